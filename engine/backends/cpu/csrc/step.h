// One step's tokens, divided into the tasks that every layer's attention works through.
#pragma once

#include <span>
#include <vector>

#include "layout.h"

namespace stoker {

// Softmax runs over a block of keys at a time. Blocks are folded into partitions, and partitions
// into the result, always left to right and aligned to absolute positions. So the rounding does not
// depend on the batch, and yet threads can take a partition each.
constexpr int kBlockPages = 4;
constexpr int kBlock = kBlockPages * kPageSize;
constexpr int kPartition = 4 * kBlock;

struct Token {
  int row, position;
  const int32_t* pages;  // of its sequence
};

// Consecutive rows that land in one page.
struct PageWrite {
  int row, count, page, offset;
};

// Tokens that attend together, loading the keys that they share once.
struct Cohort {
  int first, count;  // in Step::by_prefix
  int partitions;
  int partials;  // if threads share its partitions, where their results start; else -1
};

struct AttentionTask {
  int cohort, first_partition, end_partition;
};

struct Step {
  using Ints = std::span<const int32_t>;

  // `group` is the number of query heads for each KV head.
  Step(Ints tokens, Ints positions, std::vector<const int32_t*> row_pages, Ints output_rows,
       int kv_heads, int group, int threads);

  int rows() const { return static_cast<int>(tokens.size()); }

  Ints tokens, positions, output_rows;
  std::vector<PageWrite> writes;
  std::vector<Token> by_prefix;  // sorted so that sequences with a common prefix are neighbours
  std::vector<Cohort> cohorts;
  std::vector<int> split_cohorts;
  std::vector<AttentionTask> tasks;  // for each KV head
  int partials = 0;                  // (token, partition) pairs of the split cohorts

 private:
  void sort_by_prefix(const std::vector<const int32_t*>& row_pages);
  void form_cohorts(int most_tokens);
  void share_out(int wanted_tasks);
};

}  // namespace stoker

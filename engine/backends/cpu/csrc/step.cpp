#include "step.h"

#include <algorithm>

namespace stoker {
namespace {
constexpr int kCohortQueries = 96;
constexpr int kTasksPerThread = 8;

bool share_first_block(const Token& a, const Token& b) {
  return std::min(a.position, b.position) >= kBlock &&
         std::equal(a.pages, a.pages + kBlockPages, b.pages);
}
}  // namespace

Step::Step(Ints tokens, Ints positions, std::vector<const int32_t*> row_pages, Ints output_rows,
           int kv_heads, int group, int threads)
    : tokens(tokens), positions(positions), output_rows(output_rows) {
  for (int row = 0; row < rows(); row++) {
    const int page = row_pages[row][positions[row] / kPageSize];
    if (writes.empty() || writes.back().page != page)
      writes.push_back({row, 0, page, positions[row] % kPageSize});
    writes.back().count++;
  }
  sort_by_prefix(row_pages);
  form_cohorts(std::max(kCohortQueries / group, 1));
  share_out(divide_up(kTasksPerThread * threads, kv_heads));
}

void Step::sort_by_prefix(const std::vector<const int32_t*>& row_pages) {
  struct Sequence {
    int first_row, end_row;
    Ints pages;
  };
  std::vector<Sequence> sequences;
  for (int row = 0; row < rows(); row++) {
    if (row == 0 || row_pages[row] != row_pages[row - 1]) sequences.push_back({row, row, {}});
    sequences.back().end_row++;
    sequences.back().pages = Ints(row_pages[row], positions[row] / kPageSize + 1);
  }
  std::ranges::sort(sequences, std::ranges::lexicographical_compare, &Sequence::pages);
  for (const Sequence& sequence : sequences)
    for (int row = sequence.first_row; row < sequence.end_row; row++)
      by_prefix.push_back({row, positions[row], row_pages[row]});
}

void Step::form_cohorts(int most_tokens) {
  for (int index = 0; index < rows(); index++) {
    const Token& token = by_prefix[index];
    const bool joins = index > 0 && cohorts.back().count < most_tokens &&
                       (token.pages == by_prefix[index - 1].pages ||
                        share_first_block(token, by_prefix[index - 1]));
    if (!joins) cohorts.push_back({index, 0, 0, -1});
    cohorts.back().count++;
    cohorts.back().partitions =
        std::max(cohorts.back().partitions, token.position / kPartition + 1);
  }
}

void Step::share_out(int wanted_tasks) {
  int64_t work = 0;
  for (const Cohort& cohort : cohorts) work += cohort.count * cohort.partitions;
  for (int index = 0; Cohort& cohort : cohorts) {
    const int own_work = cohort.count * cohort.partitions;
    if (cohort.partitions > 1 && own_work > work / wanted_tasks) {
      cohort.partials = partials;
      partials += own_work;
      split_cohorts.push_back(index);
      for (int part = 0; part < cohort.partitions; part++) tasks.push_back({index, part, part + 1});
    } else {
      tasks.push_back({index, 0, cohort.partitions});
    }
    index++;
  }
}

}  // namespace stoker

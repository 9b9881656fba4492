// Causal attention over pages. step.h explains blocks, partitions and cohorts.
#pragma once

#include "kv_page.h"
#include "kv_store.h"
#include "product.h"
#include "softmax.h"

namespace stoker {
namespace {

// A query is one head of one token. A cohort's queries for one KV head are numbered token by token.
template <class Multiplier>
class Attention {
  using Format = typename Multiplier::Left;
  using Value = typename Format::Value;
  static constexpr int kBatch = round_up(24, Multiplier::kRows);  // queries whose scores fit in L1
  static constexpr int kScoreStride = kBlock + kStrip;

 public:
  static void run(Workspace& work, const Step& step, const AttentionLayer& layer,
                  const Rows& rotary, Rows& qkv, Rows& out) {
    out.resize(step.rows());
    const int heads = layer.kv->heads, writes = step.writes.size(), tasks = step.tasks.size();
    work.pool.each(heads * writes, [&](int task) {
      store_page(layer, step.writes[task / heads], task % heads, rotary, qkv);
    });
    const Attention self(work, step, layer, qkv, out);
    work.pool.each(heads * tasks,
                   [&](int task) { self.attend(step.tasks[task / heads], task % heads); });
    work.pool.each(heads * step.split_cohorts.size(), [&](int task) {
      self.gather(step.cohorts[step.split_cohorts[task / heads]], task % heads);
    });
  }

 private:
  // A task's working space. A query's state is `state_` floats: the weighted values, then its
  // Tally.
  struct Scratch {
    Line* pages;
    float *total, *latest;  // states: of the partitions so far, and of the one in hand
    float *product, *query_units;
    Value* queries;
  };

  Attention(Workspace& work, const Step& step, const AttentionLayer& layer, const Rows& qkv,
            Rows& out)
      : step_(step),
        kv_(*layer.kv),
        layer_(layer.layer),
        window_(layer.window),
        scale_(layer.scale * kLog2E),
        group_(layer.heads / kv_.heads),
        state_(kv_.dim + kPanel),
        qkv_(qkv),
        out_(out),
        partials_(work.partials.reserve<float>(size_t(step.partials) * layer.heads * state_)) {}

  Tally& tally(float* state) const { return *reinterpret_cast<Tally*>(state + kv_.dim); }

  const Token& token_of(const Cohort& cohort, int query) const {
    return step_.by_prefix[cohort.first + query / group_];
  }

  Span visible(const Token& token, int start) const {
    const int end = token.position + 1 - start;
    return {end > window_ ? end - window_ : 0, std::min(end, kBlock)};
  }

  // The offset of a query's channels in a row of `qkv_` or `out_`.
  int channels(int head, int query) const {
    return (head * group_ + query % group_) * kv_.head_dim;
  }

  float* partial(const Cohort& cohort, size_t head, int partition) const {
    const size_t token = head * step_.partials + cohort.partials + partition * cohort.count;
    return partials_ + token * group_ * state_;
  }

  void attend(const AttentionTask& task, int head) const {
    const Cohort& cohort = step_.cohorts[task.cohort];
    const int count = cohort.count * group_, dim = kv_.dim;
    const int padded = round_up(count, kPanel),
              floats = (3 * padded + 2 * kSpareRows + kBatch) * state_;
    Scratch own;
    own.pages = thread_scratch().reserve<Line>(kBlockPages * dim + floats / kPanel);
    own.total = reinterpret_cast<float*>(own.pages + kBlockPages * dim);
    own.latest = own.total + count * state_;
    own.product = own.latest + count * state_;
    own.query_units = own.product + (kBatch + kSpareRows) * dim;
    own.queries = reinterpret_cast<Value*>(own.query_units + padded);
    float *total = own.total, *latest = own.latest;

    for (int query = 0; query < count; query++) {
      const float* q = qkv_[token_of(cohort, query).row] + channels(head, query);
      for (int i = 0; i < dim; i += kLanes)
        store(own.product + i, load_first(q + i, kv_.head_dim - i, 0) * scale_);
      own.query_units[query] = Format::encode(own.product, dim, own.queries + query * dim);
    }

    const bool split = cohort.partials >= 0;
    for (int partition = task.first_partition; partition < task.end_partition; partition++) {
      float* states = split ? partial(cohort, head, partition) : partition ? latest : total;
      for (int query = 0; query < count; query++) {
        std::fill_n(states + query * state_, dim, 0.0f);
        tally(states + query * state_) = {-kInfinity, 0};
      }
      for (int start = partition * kPartition; start < (partition + 1) * kPartition;
           start += kBlock)
        for (int first = 0, end; first < count; first = end) {
          end = first + 1;
          if (visible(token_of(cohort, first), start).empty()) continue;
          end = end_of_batch(cohort, first, start);
          attend_block(cohort, head, start, first, end, own, states);
        }
      if (states == latest) fold(cohort, latest, total);
    }
    if (!split) emit(cohort, head, total);
  }

  // How far the queries from `first` on can use the same pages for the block at `start`.
  int end_of_batch(const Cohort& cohort, int first, int start) const {
    const int limit = std::min(first + kBatch, cohort.count * group_), page = start / kPageSize;
    int end = round_up(first + 1, group_);
    for (const Token* a = &token_of(cohort, first); end < limit; end += group_, a++) {
      const Token* b = a + 1;
      const bool whole = std::min(a->position, b->position) >= start + kBlock - 1;
      if (a->pages != b->pages &&
          !(whole && std::equal(a->pages + page, a->pages + page + kBlockPages, b->pages + page)))
        break;
    }
    return std::min(end, limit);
  }

  // A page of the block that this thread is likely to read after the one at `start`.
  const Line* next_page(const Token& token, int head, int start, int index) const {
    const bool is_last = start + kBlock > token.position;
    const int page = (is_last ? 0 : start / kPageSize + kBlockPages) + index;
    return kv_.lines(layer_, token.pages[std::min(page, token.position / kPageSize)],
                     (head + is_last) % kv_.heads, KvPool::kKeys);
  }

  void attend_block(const Cohort& cohort, int head, int start, int first, int end,
                    const Scratch& own, float* states) const {
    alignas(64) float scores[kBatch + kSpareRows][kScoreStride];
    alignas(64) Value weights[kBatch + kSpareRows][kScoreStride];
    Units units;
    Update updates[kBatch];
    const int rows = end - first, dim = kv_.dim;
    const Token& last = token_of(cohort, end - 1);  // sees the most of this block
    const int32_t* page_ids = last.pages + start / kPageSize;
    const int pages = std::min((last.position - start) / kPageSize + 1, kBlockPages);

    const Line* values[kBlockPages];
    for (int page = 0; page < pages; page++) {
      const Line* stored = kv_.lines(layer_, page_ids[page], head, KvPool::kKeys);
      const Line* keys =
          read_page<Format::kScaled>(kv_, stored, own.pages, units.keys + page * kPageSize);
      values[page] = stored + kv_.part_lines;
      // The block before has prefetched the first two pages: now the others' keys, then their
      // values.
      const Line* upcoming = kv_.lines(layer_, page_ids[std::min(2 + page % 2, pages - 1)], head,
                                       page < 2 ? KvPool::kKeys : KvPool::kValues);
      Multiplier::multiply({own.queries + first * dim, size_t(dim), rows, &keys, 1, dim,
                            scores[0] + page * kPageSize, kScoreStride, upcoming});
    }
    for (int page = 0; page < pages; page++)
      values[page] = read_page<Format::kScaled>(kv_, values[page], own.pages + page * dim,
                                                units.values + page * kPageSize);
    for (int row = 0; row < rows; row++)
      updates[row] = soften<Format>(
          scores[row], pages * kPageSize, visible(token_of(cohort, first + row), start),
          own.query_units[first + row], kv_.format == KvPool::kBf16 ? nullptr : &units,
          weights[row], tally(states + (first + row) * state_));
    for (int column = 0; column < dim; column += kStrip) {
      Multiplier::multiply({weights[0], kScoreStride, rows, values, pages, kPageSize,
                            own.product + column, size_t(dim),
                            next_page(last, head, start, column / kStrip)});
      for (int page = 0; page < pages; page++) values[page] += kPageSize;
    }
    for (int row = 0; row < rows; row++) {
      float* state = states + (first + row) * state_;
      for (int i = 0; i < dim; i += kLanes)
        store(state + i, multiply_add(load(state + i), splat(updates[row].decay),
                                      load(own.product + row * dim + i) * updates[row].scale));
    }
  }

  void fold(const Cohort& cohort, float* parts, float* totals) const {
    for (int query = 0; query < cohort.count * group_; query++) {
      float *part = parts + query * state_, *total = totals + query * state_;
      if (tally(part).sum == 0) continue;  // it saw none of the partition
      const float max = std::max(tally(total).max, tally(part).max);
      const Floats kept = exp2(splat(tally(total).max - max));
      const Floats added = exp2(splat(tally(part).max - max));
      for (int i = 0; i < kv_.dim; i += kLanes)
        store(total + i, multiply_add(load(total + i), kept, load(part + i) * added));
      tally(total) = {max, tally(total).sum * kept[0] + tally(part).sum * added[0]};
    }
  }

  void gather(const Cohort& cohort, int head) const {
    float* total = partial(cohort, head, 0);
    for (int partition = 1; partition < cohort.partitions; partition++)
      fold(cohort, partial(cohort, head, partition), total);
    emit(cohort, head, total);
  }

  void emit(const Cohort& cohort, int head, float* states) const {
    for (int query = 0; query < cohort.count * group_; query++) {
      float* state = states + query * state_;
      float* out = out_[token_of(cohort, query).row] + channels(head, query);
      const float scale = 1 / tally(state).sum;
      for (int i = 0; i < kv_.head_dim; i++) out[i] = state[i] * scale;
    }
  }

  const Step& step_;
  const KvPool& kv_;
  const int layer_, window_;
  const float scale_;
  const int group_, state_;
  const Rows& qkv_;
  Rows& out_;
  float* const partials_;  // [KV head][split cohort][partition][query][state_]
};

}  // namespace
}  // namespace stoker

// What the layers keep between steps: the pool's pages, and each slot's recurrent state.
#pragma once

#include <deque>

#include "kv_cache.h"
#include "pool.h"

namespace stoker {

class Storage {
 public:
  // For the same tokens, a page of each table from `first_table` on.
  struct Pages {
    int first_table;
    std::vector<std::vector<int>> rows;

    bool has(const KvCache& cache) const {
      return size_t(cache.table - first_table) < rows[0].size();
    }
  };

  Storage(Pool& threads, KvCache::Format format) : threads_(threads), format_(format) {}

  // These come before `allocate`, in the order of the layers.
  void add_cache(int table, int heads, int head_dim);
  void add_state(size_t values) { state_starts_.push_back(state_values() + values); }
  void allocate(int pages, int slots);

  size_t state_values() const { return state_starts_.back(); }
  size_t state_values(int layer) const {
    return state_starts_.at(layer + 1) - state_starts_[layer];
  }
  float* state(size_t slot, int layer) const {
    return states_.data<float>() + slot * state_values() + state_starts_[layer];
  }

  // KV moves as [token][layer][keys | values][head][channel]. A save lasts until the next one.
  size_t token_values(const Pages&) const;
  uint16_t* save(const Pages&);
  void load(const Pages&, const uint16_t* from);

  PagePool pool;
  std::deque<KvCache> caches;
  int slots = 0;

 private:
  template <class Move>
  void each_token(const Pages&, Move move);

  Pool& threads_;
  const KvCache::Format format_;
  std::vector<size_t> table_lines_, state_starts_{0};
  Memory states_, saved_;
};

}  // namespace stoker

// One query's softmax over one block of keys.
#pragma once

#include "formats.h"

namespace stoker {
namespace {

// A query's softmax so far, in base 2.
struct Tally {
  float max, sum;
};

// Keys of a block.
struct Span {
  int first, end;
  bool empty() const { return first >= end; }
};

// Of each key and value of a block, where the pool holds integers.
struct alignas(64) Units {
  float keys[kBlock], values[kBlock];
};

// The weighted values so far become `decay` times themselves plus `scale` times the block's.
struct Update {
  float decay, scale;
};

// Turns `count` scores, which are in units of `query_unit`, into weights.
template <class Format>
Update soften(float* scores, int count, Span visible, float query_unit, const Units* units,
              typename Format::Value* weights, Tally& tally) {
  if (visible.empty()) return std::fill_n(weights, count, 0), Update{1, 0};
  if (units)
    for (int i = 0; i < count; i += kLanes)
      store(scores + i, load(scores + i) * load(units->keys + i) * query_unit);
  for (int i = 0; i < visible.first; i++) scores[i] = -kInfinity;
  for (int i = visible.end; i < count; i++) scores[i] = -kInfinity;
  Floats even = splat(tally.max), odd = even, sum{};
  for (int i = 0; i < count; i += 2 * kLanes) {
    even = maximum(even, load(scores + i));
    odd = maximum(odd, load(scores + i + kLanes));
  }
  const float max = max_of(maximum(even, odd));
  for (int i = 0; i < count; i += kLanes) {
    Floats weight = exp2(load(scores + i) - max);
    sum += weight;
    if (units) weight *= load(units->values + i);
    if constexpr (Format::kScaled) {
      store(scores + i, weight);
    } else {
      Format::put(weights + i, weight);
    }
  }
  const float decay = exp2(splat(tally.max - max))[0];
  tally = {max, tally.sum * decay + sum_of(sum)};
  return {decay, Format::kScaled ? Format::encode(scores, count, weights) : 1};
}

}  // namespace
}  // namespace stoker

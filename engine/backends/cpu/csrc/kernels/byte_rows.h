// Rounds a row of activations to bytes, a group at a time.
#pragma once

#include "byte_product.h"

namespace stoker {
namespace {

constexpr int kLargestCode = 127;

// The sums of the lanes that hold the first pair of a step, and the second, in lanes 0 and 2.
template <class V>
inline V sum_by_pair(V v) {
  v += partners<1>(v);
  if constexpr (kLanes > 4) v += partners<4>(v);
  if constexpr (kLanes > 8) v += partners<8>(v);
  return v;
}

// The finest unit in which a group's codes fit. `kTight` is for 8-bit weights in 16-bit sums: there
// a pair of codes may add up to 128, and the magnitudes of the eight that meet in a sum to 255.
template <int kGroup, bool kTight>
float finest_unit(const float* x) {
  constexpr float kLargestEight = 255 - 8 * 0.5f;  // before rounding
  Floats largest{}, sum{};
  for (int i = 0; i < kGroup; i += kLanes) {
    const Floats v = load(x + i);
    largest = maximum(largest, magnitude(v));
    if (kTight) largest = maximum(largest, magnitude(v + partners<1>(v))), sum += magnitude(v);
  }
  if (kTight) largest = maximum(largest, sum_by_pair(sum) * (kLargestCode / kLargestEight));
  return max_of(largest) * (1.0f / kLargestCode);
}

// `x` has `depth` values, and `units` room for one for each group. Returns the row's scale.
template <class Dot, int kGroup, bool kTight>
float encode_bytes(const float* x, int depth, int zero, float* units, ByteRun* runs,
                   size_t run_stride) {
  constexpr int kLargestFactor = Dot::kLargestFactor;
  const int groups = depth / kGroup;
  float largest = 1e-30f;
  for (int group = 0; group < groups; group++)
    largest = std::max(largest, units[group] = finest_unit<kGroup, kTight>(x + group * kGroup));
  const float scale = largest / (kLargestFactor - 1), inverse = 1 / scale;

  Floats poison{};  // NaN if any value is not finite
  for (int group = 0; group < groups; group++, x += kGroup) {
    ByteRun& run = runs[group / (kRun / kGroup) * run_stride];
    const int index = group % (kRun / kGroup);
    const int factor =
        Dot::usable_factor(int(std::min(float(kLargestFactor - 1), units[group] * inverse)) + 1);
    const Floats multiplier = splat(inverse / factor);
    Ints sums{};
    for (int i = 0; i < kGroup; i += kLanes) {
      const Floats v = load(x + i);
      const Ints codes =
          Ints(Words(multiply_add(v, multiplier, splat(kRounder))) - Words(splat(kRounder)));
      store(run.codes + index * kGroup + i, low_bytes(codes));
      sums += codes;
      poison = multiply_add(v, Floats{}, poison);
    }
    sums = sum_by_pair(sums);
    run.starts[index] = Dot::start(-zero * sums[0], -zero * sums[2], factor);
    run.factors[index] = Dot::factor(factor);
    run.sums[index] = float(sums[0] + sums[2]) * factor;
  }
  return scale + sum_of(poison);
}

}  // namespace
}  // namespace stoker

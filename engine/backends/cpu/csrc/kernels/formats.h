// The number formats in which a product's operands are held.
//
// `encode` takes a multiple of kStrip floats and returns the scale that `decode` leaves out.
#pragma once

#include "vector.h"

namespace stoker {
namespace {

struct Float {
  using Value = float;
  static constexpr bool kScaled = false;

  static float encode(const float* x, int count, Value* out) {
    std::memcpy(out, x, count * sizeof(float));
    return 1;
  }
  static void put(Value* out, Floats v) { store(out, v); }
};

struct Bf16 {
  using Value = uint16_t;
  static constexpr bool kScaled = false;

  static float encode(const float* x, int count, Value* out) {
    for (int i = 0; i < count; i += kLanes) put(out + i, load(x + i));
    return 1;
  }
  static void put(Value* out, Floats v) { store(out, to_bf16(v)); }
  static float decode(Value value) { return from_bf16(value); }
};

// 16-bit integers under one scale for each slab, for CPUs that multiply those faster than floats.
// The scale keeps a slab's Euclidean length below 2^15.5, so by Cauchy-Schwarz no dot product of
// two slabs overflows 32 bits. The rounding error is about 1.4e-4 of the slab's RMS; bf16's
// is 1.7e-3.
struct Fixed {
  using Value = uint16_t;
  static constexpr bool kScaled = true;

  static float encode(const float* x, int count, Value* out) {
    Floats squares{}, largest{};
    for (int i = 0; i < count; i += kLanes) {
      const Floats v = load(x + i), square = v * v;
      squares += square;
      largest = maximum(largest, square);
    }
    // std::max keeps its first argument's NaN.
    const float by_length = std::sqrt(sum_of(squares)) / 46000;
    return round(x, count, std::max(by_length, std::sqrt(max_of(largest)) / kLargest), out);
  }
  static float decode(Value value) { return static_cast<int16_t>(value); }

 protected:
  static constexpr float kLargest = 32760;

  static float round(const float* x, int count, float scale, Value* out) {
    scale = std::max(scale, 1e-18f);
    const Floats factor = splat(1 / scale);
    for (int i = 0; i < count; i += kLanes)
      store(out + i, low_halves(Words(multiply_add(load(x + i), factor, splat(kRounder)))));
    return scale;
  }
};

// For queries and softmax weights. The scale keeps the sum of their magnitudes so small that no dot
// product with a pool's shorts overflows.
struct FixedForKv : Fixed {
  static float encode(const float* x, int count, Value* out) {
    Floats sum{}, largest{};
    for (int i = 0; i < count; i += 2 * kLanes) {
      const Floats a = magnitude(load(x + i)), b = magnitude(load(x + i + kLanes));
      sum += a + b;
      largest = maximum(largest, maximum(a, b));
    }
    constexpr float kLargestSum =
        0.99f * 0x1p31f / KvPool::kShortLimit;  // the rest is for rounding
    const float by_sum = sum_of(sum) * (1 / kLargestSum);
    return round(x, count, std::max(by_sum, max_of(largest) * (1 / kLargest)), out);
  }
};

}  // namespace
}  // namespace stoker

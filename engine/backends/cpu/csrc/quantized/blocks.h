// How quantised weights lie in memory. They take the bytes that they take in a GGUF file.
//
// A weight is `scale * (code - zero) + offset`, with an unsigned code. MXFP4's 4 bits are a small
// float, which `kFp4Codes` turns into such a code. A strip is cut along its depth into runs of 8
// blocks of 32:
//
//   run:    | header | block | block | ... |
//   block:  | scales | plane | plane | ... |      a plane for each bit of a code
//   plane:  | column 0: 4 bytes | column 1: 4 bytes | ... | column 31: 4 bytes |
//
// A step is four depths of every column, a byte each: the operand order of vpmaddubsw, vpdpbusd and
// AMX alike. Of a block's 8 steps, step i lies in the low bits of plane i. The steps for which
// there is no plane lie end to end in the planes' spare high bits.
#pragma once

#include <algorithm>
#include <bit>

#include "../layout.h"

namespace stoker {

constexpr int kBlockDepth = 32, kRunBlocks = 8, kRun = kRunBlocks * kBlockDepth;
constexpr int kStepDepth = 4, kBlockSteps = kBlockDepth / kStepDepth;
constexpr int kPlaneBytes = kStrip * kStepDepth, kScaleBytes = 2 * kStrip;

// What a run's header and a block's scales hold for each column.
enum class Scaling {
  kHalf,        // no header; an fp16 scale
  kSubAndMin,   // two fp16 units; a byte for the scale in the first, and one for minus the offset
  kSubPerHalf,  // an fp16 unit; a signed byte for each half of the block
  kFp4,         // for each block, a byte that is its scale's exponent as a float has it; none
};

constexpr uint8_t kFp4Codes[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

struct BlockLayout {
  int bits, zero;
  Scaling scaling;

  constexpr int header_bytes() const {
    return scaling == Scaling::kHalf        ? 0
           : scaling == Scaling::kFp4       ? kRunBlocks * kStrip
           : scaling == Scaling::kSubAndMin ? 2 * kScaleBytes
                                            : kScaleBytes;
  }
  constexpr int scale_bytes() const { return scaling == Scaling::kFp4 ? 0 : kScaleBytes; }
  constexpr int block_bytes() const { return scale_bytes() + bits * kPlaneBytes; }
  constexpr int run_bytes() const { return header_bytes() + kRunBlocks * block_bytes(); }
  bool operator==(const BlockLayout&) const = default;
};

// A zero keeps sums small enough for 16 bits, which Q4_K's are without one.
constexpr BlockLayout kQ8_0{8, 128, Scaling::kHalf}, kQ4_0{4, 8, Scaling::kHalf},
    kQ5_0{5, 16, Scaling::kHalf};
constexpr BlockLayout kQ4_K{4, 0, Scaling::kSubAndMin}, kQ5_K{5, 16, Scaling::kSubAndMin};
constexpr BlockLayout kQ6_K{6, 32, Scaling::kSubPerHalf}, kMxfp4{4, 12, Scaling::kFp4};
constexpr BlockLayout kLayouts[] = {kQ8_0, kQ4_0, kQ5_0, kQ4_K, kQ5_K, kQ6_K, kMxfp4};

// Calls piece(plane, its first bit there, the code's first bit, mask of its width in every byte)
// for each part of a step's codes.
template <int kBits, class Piece>
[[gnu::always_inline]] inline void each_piece(int step, const Piece& piece) {
  constexpr uint32_t kEveryByte = 0x01010101;
  if (step < kBits) return piece(step, 0, 0, ((1u << kBits) - 1) * kEveryByte);
  constexpr int kSpare = std::max(8 - kBits, 1);
  const int first = (step - kBits) * kBits;
#pragma GCC unroll 8
  for (int plane = 0; plane < kBits; plane++) {
    const int from = std::max(first, plane * kSpare);
    const int to = std::min(first + kBits, (plane + 1) * kSpare);
    if (from < to)
      piece(plane, kBits + from % kSpare, from - first, ((1u << (to - from)) - 1) * kEveryByte);
  }
}

// Calls visit(the number of bits, as a type).
template <class Visit>
[[gnu::always_inline]] inline void with_bits(int bits, const Visit& visit) {
  if (bits == 4) return visit(std::integral_constant<int, 4>());
  if (bits == 5) return visit(std::integral_constant<int, 5>());
  if (bits == 6) return visit(std::integral_constant<int, 6>());
  visit(std::integral_constant<int, 8>());
}

// Subnormal halves pass through subnormal floats, so flush-to-zero must stay off.
inline float from_half(uint16_t half) {
  const uint32_t bits = uint32_t(int16_t(half)) << 13 & 0x8FFFE000;
  return std::bit_cast<float>((half & 0x7C00) == 0x7C00 ? bits | 0x7F800000 : bits) * 0x1p112f;
}

}  // namespace stoker

// How quantised weights lie in memory. They take about the bytes that they take in their file.
//
// A weight is `scale * (code - zero) + offset`, with an unsigned code. Where the stored 4 bits
// stand for uneven steps, a codebook turns them into such a code. A strip is cut along its depth
// into runs of 8 blocks of 32:
//
//   run:    | header | block | block | ... |
//   header: | units | a byte for each block |     either may be missing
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

// How a column's scales are stored. Units are fp16, and subs are integers that multiply them.
enum class Scaling {
  kHalf,            // fp16 in the block
  kHalfAndZero,     // that, and in the header the offset as a multiple of it
  kPower,           // in the header, its exponent as a float has it
  kSub,             // a unit, and a signed sub in the header
  kSubAndMin,       // two units; in the block a sub for the scale, and one for minus the offset
  kSubPerHalf,      // a unit; a signed sub for each half of the block
  kNibblesPerHalf,  // as kSubAndMin, but with two subs of 4 bits for each half of the block
  kFloatPerHalf,    // for each half of the block, twice the scale in e4m3
};

enum class Codebook { kNone, kFp4, kIq4 };
constexpr uint8_t kCodebooks[][16] = {
    {},
    {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0},
    {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241},
};

struct BlockLayout {
  int bits, zero;
  Scaling scaling;
  Codebook codebook = Codebook::kNone;

  template <class... Scalings>
  constexpr bool is(Scalings... any) const {
    return ((scaling == any) || ...);
  }
  using enum Scaling;
  constexpr int units() const {
    return is(kSubAndMin, kNibblesPerHalf) ? 2 : is(kSub, kSubPerHalf);
  }
  constexpr bool has_header_subs() const { return is(kHalfAndZero, kPower, kSub); }
  constexpr bool has_halves() const { return is(kHalf, kHalfAndZero); }
  constexpr bool has_offsets() const { return is(kHalfAndZero, kSubAndMin, kNibblesPerHalf); }
  constexpr bool scales_halves() const { return is(kSubPerHalf, kNibblesPerHalf, kFloatPerHalf); }

  // Where a block's bytes start in the header.
  constexpr int header_subs(int block) const { return units() * kScaleBytes + block * kStrip; }
  constexpr int header_bytes() const { return header_subs(has_header_subs() * kRunBlocks); }
  constexpr int scale_bytes() const { return is(kPower, kSub) ? 0 : kScaleBytes; }
  constexpr int block_bytes() const { return scale_bytes() + bits * kPlaneBytes; }
  constexpr int run_bytes() const { return header_bytes() + kRunBlocks * block_bytes(); }
  bool operator==(const BlockLayout&) const = default;
};

// A zero keeps sums small enough for 16 bits, which Q2_K's and Q4_K's are without one.
constexpr BlockLayout kQ8_0{8, 128, Scaling::kHalf};
constexpr BlockLayout kQ4_0{4, 8, Scaling::kHalf};
constexpr BlockLayout kQ5_0{5, 16, Scaling::kHalf};
constexpr BlockLayout kQ2_K{2, 0, Scaling::kNibblesPerHalf};
constexpr BlockLayout kQ3_K{3, 4, Scaling::kSubPerHalf};
constexpr BlockLayout kQ4_K{4, 0, Scaling::kSubAndMin};
constexpr BlockLayout kQ5_K{5, 16, Scaling::kSubAndMin};
constexpr BlockLayout kQ6_K{6, 32, Scaling::kSubPerHalf};
constexpr BlockLayout kIq4Nl{4, 128, Scaling::kHalf, Codebook::kIq4};
constexpr BlockLayout kIq4Xs{4, 128, Scaling::kSub, Codebook::kIq4};
constexpr BlockLayout kMxfp4{4, 12, Scaling::kPower, Codebook::kFp4};
constexpr BlockLayout kNvfp4{4, 12, Scaling::kFloatPerHalf, Codebook::kFp4};
constexpr BlockLayout kInt4{4, 8, Scaling::kHalfAndZero};
constexpr BlockLayout kLayouts[] = {kQ8_0, kQ4_0,  kQ5_0,  kQ2_K,  kQ3_K,  kQ4_K, kQ5_K,
                                    kQ6_K, kIq4Nl, kIq4Xs, kMxfp4, kNvfp4, kInt4};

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
  if (bits == 2) return visit(std::integral_constant<int, 2>());
  if (bits == 3) return visit(std::integral_constant<int, 3>());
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

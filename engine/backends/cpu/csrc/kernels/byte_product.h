// Rows of bytes times one run of a quantised strip.
//
// Each group of 16 or 32 depths is summed exactly in integers, and is then scaled and added to a
// float, in the order of the depth. So the result does not depend on the tile that computed it.
#pragma once

#include "trickle.h"
#include "vector.h"

namespace stoker {
namespace {

constexpr int kMostGroups = 2 * kRunBlocks;

// One row's activations. A value is `code * its group's factor * the row's scale`.
struct alignas(64) ByteRun {
  int8_t codes[kRun];
  uint32_t starts[kMostGroups];   // a sum starts here, which takes the weights' zero out of it
  uint32_t factors[kMostGroups];  // both in the form that `Dot` wants
  float block_sums[kRunBlocks];   // which the weights' offsets multiply
};

struct ByteProduct {
  const ByteRun* left;
  int rows, blocks;
  const uint8_t* right;  // each block's 8 planes of whole bytes
  size_t block_stride;
  const float (*scales)[kStrip];  // for each group
  float (*total)[kStrip];         // for each row; added to
  const uint8_t* upcoming;        // to be prefetched meanwhile
  int upcoming_bytes;
};

// `Dot` has the members of QuadDot below.
template <class Dot_>
struct ByteTiles {
  using Dot = Dot_;
  static constexpr int kRows = Dot::kRows;

  // For three rows or more. `kZero` says whether the weights have one.
  template <int kGroup, bool kZero>
  static void multiply(const ByteProduct& product) {
    const int tiles = divide_up(product.rows, kRows);
    Trickle trickle(product.upcoming, product.upcoming_bytes,
                    tiles * (kStrip / kColumns) * product.blocks);
    for (int row = 0, left = tiles; left > 0; left--) {
      const int rows = divide_up(product.rows - row, left);  // even tiles: none is left narrow
      for (int column = 0; column < kStrip; column += kColumns)
        tile<kGroup, kZero, kRows>(product, row, rows, column, trickle);
      row += rows;
    }
  }

 private:
  static constexpr int kVectors = 2, kColumns = kVectors * kLanes;

  template <int kGroup, bool kZero, int kTileRows>
  static void tile(const ByteProduct& product, int row, int rows, int column, Trickle& trickle) {
    if (rows == kTileRows)
      return exact_tile<kGroup, kZero, kTileRows>(product, row, column, trickle);
    if constexpr (kTileRows > std::min(3, kRows / 2))
      tile<kGroup, kZero, kTileRows - 1>(product, row, rows, column, trickle);
  }

  template <int kGroup, bool kZero, int kTileRows>
  [[gnu::noinline]] static void exact_tile(const ByteProduct& product, int row, int column,
                                           Trickle& shared_trickle) {
    constexpr int kGroups = kBlockDepth / kGroup, kSteps = kGroup / kStepDepth;
    const ByteRun* left = product.left + row;
    const uint8_t* block = product.right + column * kStepDepth;
    const size_t block_stride = product.block_stride;
    const float* scales = product.scales[0] + column;
    float* total = product.total[row] + column;
    Trickle trickle = shared_trickle;
    for (size_t group = 0, end = product.blocks * kGroups; group < end; block += block_stride) {
      trickle.turn();
#pragma GCC unroll 1
      for (int part = 0; part < kGroups; part++, group++, scales += kStrip) {
        const uint8_t* planes = block + part * kSteps * kPlaneBytes;
        Words sums[kTileRows][kVectors];
#pragma GCC unroll 8
        for (int step = 0; step < kSteps; step++) {
          Words right[kVectors];
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; v++)
            right[v] = load<Words>(planes + step * kPlaneBytes + v * sizeof(Words));
#pragma GCC unroll 8
          for (int r = 0; r < kTileRows; r++) {
            const Words codes = repeat(left[r].codes + group * kGroup + step * kStepDepth);
            if (step > 0) {
              Dot::dot(sums[r], codes, right);
            } else {
              Dot::template first<kZero>(sums[r], left[r].starts + group, codes, right);
            }
          }
        }
#pragma GCC unroll 8
        for (int r = 0; r < kTileRows; r++) {
          const Words factor = repeat(left[r].factors + group);
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; v++) {
            float* sum = total + r * kStrip + v * kLanes;
            store(sum, multiply_add(Dot::scale(sums[r][v], factor), load(scales + v * kLanes),
                                    load(sum)));
          }
        }
      }
    }
    shared_trickle = trickle;
  }
};

// For instructions that add four products of bytes to a 32-bit sum.
template <int kTileRows, Words (*kDotQuads)(Words sums, Words unsigned_bytes, Words signed_bytes)>
struct QuadDot {
  static constexpr int kRows = kTileRows;
  static constexpr bool kNarrow = false;

  static uint32_t start(int first_pairs, int second_pairs) { return first_pairs + second_pairs; }
  static uint32_t factor(int value) { return std::bit_cast<uint32_t>(float(value)); }

  static Words add(Words sum, Words left, Words right) { return kDotQuads(sum, right, left); }
  // The same for a row of a tile, at a group's first step and at the others.
  template <bool kZero, int kVectors>
  static void first(Words (&sums)[kVectors], const uint32_t* start, Words left,
                    const Words (&right)[kVectors]) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; v++)
      sums[v] = kDotQuads(kZero ? repeat(start) : Words{}, right[v], left);
  }
  template <int kVectors>
  static void dot(Words (&sums)[kVectors], Words left, const Words (&right)[kVectors]) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; v++) sums[v] = kDotQuads(sums[v], right[v], left);
  }
  static Floats scale(Words sum, Words factor) { return to_floats(Ints(sum)) * Floats(factor); }
};

}  // namespace
}  // namespace stoker

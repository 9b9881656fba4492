// Rows times one strip: the inner loop of the linear layers and of attention.
//
// A multiplier names its formats (Left, Right) and has `multiply(Product)`. Each sum runs over the
// depth in order, by the same instruction for any number of rows.
#pragma once

#include "formats.h"
#include "trickle.h"

namespace stoker {
namespace {

template <class Value>
struct Product {
  const Value* left;  // [rows][pieces * depth]
  size_t left_stride;
  int rows;
  const Line* const* right;  // for each piece, a panel of depth / 2 lines and then the second
  int pieces, depth;
  float* out;  // [rows][kStrip]
  size_t out_stride;
  const Line* upcoming;  // as many lines as `right` has, to be prefetched meanwhile

  Trickle trickle(int turns) const { return {upcoming, pieces * depth * int(sizeof(Line)), turns}; }
};

// A multiplier that holds a tile of sums in vector registers. `Dot` says how, with
// `kRows`, `kPhases`, `right(words, phase)`, `left(pair, phase)`, `dot` and `finish`.
template <class Dot>
struct RegisterTiles {
  using Left = typename Dot::Left;
  using Right = typename Dot::Right;
  using Task = Product<typename Left::Value>;
  static constexpr int kRows = Dot::kRows;

  static void multiply(const Task& product) {
    const int tiles = divide_up(product.rows, kRows);
    if (product.rows <= kWideRows) return sweep<kWideVectors, kWideRows>(product, 1);
    sweep<2, kRows>(product, tiles);
  }

 private:
  // Few rows leave registers for more columns, which keeps enough sums in flight.
  static constexpr int kWideRows = 2;
  static constexpr int kUnrolled = Dot::kPhases == 1 ? 4 : 2;  // pairs of depths between prefetches
  static constexpr int kWideVectors = std::min(4, kStrip / kLanes);

  template <int kVectors, int kMostRows>
  static void sweep(const Task& product, int tiles) {
    constexpr int kColumns = kVectors * kLanes;
    Trickle trickle = product.trickle(tiles * (kStrip / kColumns) * product.pieces * product.depth /
                                      (2 * kUnrolled));
    for (int column = 0; column < kStrip; column += kColumns)
      for (int row = 0, left = tiles; left > 0; left--) {
        const int rows = divide_up(product.rows - row, left);  // even tiles: none is left narrow
        tile<kVectors, kMostRows>(product, row, rows, column, trickle);
        row += rows;
      }
  }

  template <int kVectors, int kTileRows>
  static void tile(const Task& product, int row, int rows, int column, Trickle& trickle) {
    if (rows == kTileRows) return exact_tile<kVectors, kTileRows>(product, row, column, trickle);
    if constexpr (kTileRows > 1) tile<kVectors, kTileRows - 1>(product, row, rows, column, trickle);
  }

  template <int kVectors, int kTileRows>
  [[gnu::noinline]] static void exact_tile(const Task& product, int row, int column,
                                           Trickle& shared_trickle) {
    const int pairs = product.depth / 2;
    const size_t stride = product.left_stride;
    const auto* left = product.left + row * stride;
    Trickle trickle = shared_trickle;
    typename Dot::Sum sums[kTileRows][kVectors] = {};
    for (int piece = 0; piece < product.pieces; piece++) {
      const Line* line = product.right[piece] + column / kPanel * pairs;
      const int first = column % kPanel;
      for (const Line* end = line + pairs; line != end;) {
        trickle.turn();
#pragma GCC unroll 8
        for (int pair = 0; pair < kUnrolled; pair++, line++, left += 2)
#pragma GCC unroll 2
          for (int phase = 0; phase < Dot::kPhases; phase++) {
            Words right[kVectors];
#pragma GCC unroll 4
            for (int v = 0; v < kVectors; v++) {
              const Line& own = line[v * kLanes / kPanel * pairs];
              right[v] = Dot::right(load<Words>(own.values[first + v * kLanes % kPanel]), phase);
            }
#pragma GCC unroll 16
            for (int r = 0; r < kTileRows; r++)
              Dot::dot(sums[r], Dot::left(left + r * stride, phase), right);
          }
      }
    }
    shared_trickle = trickle;
    float* out = product.out + row * product.out_stride + column;
    const size_t out_stride = product.out_stride;
#pragma GCC unroll 16
    for (int r = 0; r < kTileRows; r++)
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; v++)
        store(out + r * out_stride + v * kLanes, Dot::finish(sums[r][v]));
  }
};

// Floats times bf16, widened on the fly: a pair's even depth, then its odd one.
template <int kTileRows>
struct FloatDot {
  using Left = Float;
  using Right = Bf16;
  using Sum = Floats;
  static constexpr int kRows = kTileRows, kPhases = 2;

  static Words right(Words pairs, int phase) { return phase ? pairs & 0xFFFF0000 : pairs << 16; }
  static Floats left(const float* pair, int phase) { return splat(pair[phase]); }
  template <int kVectors>
  static void dot(Sum (&sums)[kVectors], Floats left, const Words (&right)[kVectors]) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; v++) sums[v] = multiply_add(left, Floats(right[v]), sums[v]);
  }
  static Floats finish(Sum sum) { return sum; }
};

// For instructions that take a whole pair of 16-bit values from each side.
struct PairDot {
  static constexpr int kPhases = 1;

  static Words right(Words pairs, int) { return pairs; }
  static Words left(const uint16_t* pair, int) { return repeat(pair); }
};

}  // namespace
}  // namespace stoker

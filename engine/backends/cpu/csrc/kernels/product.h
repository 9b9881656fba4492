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
  const Line* const* right;  // for each piece, the lines of one panel and then of the second
  int pieces, depth;
  float* out;  // [rows][kStrip]
  size_t out_stride;
  const Line* upcoming;  // as many lines as `right` has, to be prefetched meanwhile

  static constexpr int kWordDepth = sizeof(Value) == 1 ? 4 : 2;  // depths in a word of `right`

  int panel_lines() const { return depth / kWordDepth; }
  Trickle trickle(int turns) const {
    return {upcoming, 2 * pieces * panel_lines() * int(sizeof(Line)), turns};
  }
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
  static constexpr int kUnrolled = Dot::kPhases == 1 ? 4 : 2;  // lines between prefetches
  static constexpr int kWideVectors = std::min(4, kStrip / kLanes);

  template <int kVectors, int kMostRows>
  static void sweep(const Task& product, int tiles) {
    constexpr int kColumns = kVectors * kLanes;
    Trickle trickle = product.trickle(tiles * (kStrip / kColumns) * product.pieces *
                                      product.panel_lines() / kUnrolled);
    // Even tiles, so that none is left narrow: the first few are taller by a row.
    const int height = product.rows / tiles, tall_rows = product.rows % tiles * (height + 1);
    for (int column = 0; column < kStrip; column += kColumns) {
      if (tall_rows) stack<kVectors, kMostRows>(product, 0, tall_rows, height + 1, column, trickle);
      stack<kVectors, kMostRows>(product, tall_rows, product.rows, height, column, trickle);
    }
  }

  // The rows from `first` to `end`, in tiles of one height.
  template <int kVectors, int kTileRows>
  static void stack(const Task& product, int first, int end, int height, int column,
                    Trickle& trickle) {
    if (height == kTileRows)
      return exact_stack<kVectors, kTileRows>(product, first, end, column, trickle);
    if constexpr (kTileRows > 1)
      stack<kVectors, kTileRows - 1>(product, first, end, height, column, trickle);
  }

  template <int kVectors, int kTileRows>
  [[gnu::noinline]] static void exact_stack(const Task& task, int first, int end, int column,
                                            Trickle& shared_trickle) {
    const Task product = task;  // copies, which no store can be taken to change
    Trickle trickle = shared_trickle;
    for (int row = first; row < end; row += kTileRows)
      tile<kVectors, kTileRows>(product, row, column, trickle);
    shared_trickle = trickle;
  }

  template <int kVectors, int kTileRows>
  [[gnu::always_inline]] static void tile(const Task& product, int row, int column,
                                          Trickle& trickle) {
    const int lines = product.panel_lines();
    const size_t stride = product.left_stride;
    const auto* left = product.left + row * stride;
    typename Dot::Sum sums[kTileRows][kVectors] = {};
    for (int piece = 0; piece < product.pieces; piece++) {
      const Line* line = product.right[piece] + column / kPanel * lines;
      const int first = column % kPanel;
      for (const Line* end = line + lines; line != end;) {
        trickle.turn();
#pragma GCC unroll 8
        for (int i = 0; i < kUnrolled; i++, line++, left += Task::kWordDepth)
#pragma GCC unroll 2
          for (int phase = 0; phase < Dot::kPhases; phase++) {
            Words right[kVectors];
#pragma GCC unroll 4
            for (int v = 0; v < kVectors; v++) {
              const Line& own = line[v * kLanes / kPanel * lines];
              right[v] = Dot::right(load<Words>(own.values[first + v * kLanes % kPanel]), phase);
            }
#pragma GCC unroll 16
            for (int r = 0; r < kTileRows; r++)
              Dot::dot(sums[r], Dot::left(left + r * stride, phase), right);
          }
      }
    }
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

// For instructions that take a whole word from each side: two 16-bit values, or four bytes.
struct WordDot {
  static constexpr int kPhases = 1;

  static Words right(Words words, int) { return words; }
  static Words left(const void* word, int) { return repeat(word); }
};

// `kDot` adds the products of a word's integers to a 32-bit sum. If they are bytes, those of its
// first operand are unsigned, and those of its second signed.
template <class Format, int kTileRows, Words (*kDot)(Words sums, Words, Words)>
struct IntegerDot : WordDot {
  using Left = Format;
  using Right = Format;
  using Sum = Words;
  static constexpr int kRows = kTileRows;

  template <int kVectors>
  static void dot(Sum (&sums)[kVectors], Words left, const Words (&right)[kVectors]) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; v++)
      sums[v] = std::is_signed_v<typename Left::Value> ? kDot(sums[v], right[v], left)
                                                       : kDot(sums[v], left, right[v]);
  }
  static Floats finish(Sum sum) { return to_floats(Ints(sum)); }
};

}  // namespace
}  // namespace stoker

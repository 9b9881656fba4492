// Products on AMX. It takes every 16-bit one, even of one row, since it rounds differently from
// vdpbf16ps.
#pragma once

#include "amx_tiles.h"

namespace stoker {
namespace {

//            right 6   right 7
//   left 4   sums 0    sums 1
//   left 5   sums 2    sums 3
struct MatrixTiles {
  using Left = NativeBf16;
  using Right = NativeBf16;
  using Task = Product<uint16_t>;
  static constexpr int kRows = 2 * kTileRows;

  static void multiply(const Task& product) {
    configure_tiles<sizeof(Line)>();
    Trickle trickle = product.trickle(divide_up(product.rows, kRows) * product.pieces *
                                      product.depth / (2 * kTileRows));
    for (int row = 0; row < product.rows; row += kRows) {
      if (product.rows - row > kTileRows) {
        tile<true>(product, row, trickle);
      } else {
        tile<false>(product, row, trickle);
      }
    }
  }

  template <bool kTall>
  static void tile(const Task& product, int row, Trickle& trickle) {
    const int pairs = product.depth / 2;
    const size_t stride = product.left_stride;
    const uint16_t* left = product.left + row * stride;
    tile_zero<0>(), tile_zero<1>();
    if (kTall) tile_zero<2>(), tile_zero<3>();
    for (int piece = 0; piece < product.pieces; piece++)
      for (int pair = 0; pair < pairs; pair += kTileRows, left += 2 * kTileRows) {
        trickle.turn();
        tile_load<4>(left, stride * sizeof *left);
        tile_load<6>(product.right[piece] + pair, sizeof(Line));
        tile_dot<0, 4, 6>();
        tile_load<7>(product.right[piece] + pairs + pair, sizeof(Line));
        tile_dot<1, 4, 7>();
        if (!kTall) continue;
        tile_load<5>(left + kTileRows * stride, stride * sizeof *left);
        tile_dot<2, 5, 6>();
        tile_dot<3, 5, 7>();
      }
    float* out = product.out + row * product.out_stride;
    const size_t bytes = product.out_stride * sizeof *out;
    tile_store<0>(out, bytes), tile_store<1>(out + kPanel, bytes);
    out += kTileRows * product.out_stride;
    if (kTall) tile_store<2>(out, bytes), tile_store<3>(out + kPanel, bytes);
  }
};

// Integer sums are exact, so VNNI can take the products that would leave the tiles mostly empty.
struct ByteMatrixTiles {
  using Dot = VnniTiles::Dot;
  static constexpr int kRows = kTileRows;

  template <int kGroup, bool kStarts>
  static void multiply(const ByteProduct& product) {
    if (kGroup < kBlockDepth || product.rows <= Dot::kRows)
      return VnniTiles::multiply<kGroup, kStarts>(product);
    configure_tiles<kBlockDepth>();
    Trickle trickle(product.upcoming, product.upcoming_bytes, product.rows);
    alignas(64) uint32_t sums[kRunBlocks][kTileRows][kStrip];
    for (int first = 0; first < product.rows; first += kTileRows) {
      for (int block = 0; block < product.blocks; block++)
        (block % 2 ? sum_block<2, 5> : sum_block<0, 4>)(product, first, block, sums[block][0]);
      for (int row = first; row < std::min(first + kTileRows, product.rows); row++) {
        trickle.turn();
        const ByteRun& left = product.left[row];
        for (int i = 0; i < kStrip; i += kLanes) {
          Floats total = load(product.total[row] + i);
          for (int block = 0; block < product.blocks; block++) {
            const Words sum = load<Words>(sums[block][row - first] + i) + left.starts[block];
            total = multiply_add(Dot::scale(sum, repeat(left.factors + block)),
                                 load(product.scales[block] + i), total);
          }
          store(product.total[row] + i, total);
        }
      }
    }
  }

  template <int kSums, int kLeft>
  static void sum_block(const ByteProduct& product, int row, int block, uint32_t* out) {
    const uint8_t* right = product.right + block * product.block_stride;
    tile_zero<kSums>(), tile_zero<kSums + 1>();
    tile_load<kLeft>(product.left[row].codes + block * kBlockDepth, sizeof(ByteRun));
    tile_load<6>(right, kPlaneBytes), tile_load<7>(right + sizeof(Line), kPlaneBytes);
    tile_dot_bytes<kSums, kLeft, 6>(), tile_dot_bytes<kSums + 1, kLeft, 7>();
    tile_store<kSums>(out, kStrip * sizeof *out),
        tile_store<kSums + 1>(out + kPanel, kStrip * sizeof *out);
  }
};

}  // namespace
}  // namespace stoker

// A linear layer, with its bias or gated activation applied while the sums are still in cache.
#pragma once

#include "product.h"

namespace stoker {
namespace {

constexpr int kFewestBandRows = 48, kMostBandRows = 192;

inline Floats silu(Floats x) { return x / (1 + exp2(-maximum(splat(-126), x * kLog2E))); }

template <class Multiplier>
class Linear {
  using Value = typename Multiplier::Left::Value;
  static constexpr int kStride = kSlab + kStrip;  // not a power of two, or rows share cache sets

 public:
  static void run(Workspace& work, const Matrix& matrix, const Rows& in, Rows& out) {
    out.resize(in.count);
    if (in.count == 0) return;
    const Linear self(work, matrix, in, out);
    work.pool.each_row(in.count, [&](int row) { self.encode(row); });

    // A band of rows stays in the L2 cache while the strips stream past it.
    const int fitting = l2_cache_bytes() / 2 / (matrix.depth * sizeof(Value));
    const int bands = divide_up(in.count, std::clamp(fitting, kFewestBandRows, kMostBandRows));
    const int band =
        std::min(round_up(divide_up(in.count, bands), Multiplier::kRows), kMostBandRows);
    work.pool.each(divide_up(in.count, band) * matrix.strips, [&](int task) {
      const int first = task / matrix.strips * band;
      self.multiply(task % matrix.strips, first, std::min(band, in.count - first));
    });
  }

 private:
  Linear(Workspace& work, const Matrix& matrix, const Rows& in, Rows& out)
      : matrix_(matrix),
        in_(in),
        out_(out),
        operands_(work.operands.reserve<Value>(index(matrix.slabs(), kSpareRows) * kStride)),
        scales_(work.scales.reserve<float>(index(matrix.slabs(), 0))) {}

  size_t index(size_t slab, int row) const { return slab * in_.count + row; }

  void encode(int row) const {
    // A NaN left in the padding would survive the zero weights that it meets.
    std::fill(in_[row] + in_.width, in_[row] + in_.stride, 0.0f);
    for (int slab = 0; slab < matrix_.slabs(); slab++)
      scales_[index(slab, row)] =
          Multiplier::Left::encode(in_[row] + slab * kSlab, matrix_.slab_depth(slab),
                                   operands_ + index(slab, row) * kStride);
  }

  void multiply(int strip, int first, int rows) const {
    alignas(64) float part[kMostBandRows + kSpareRows][kStrip], total[kMostBandRows][kStrip];
    for (int slab = 0; slab < matrix_.slabs(); slab++) {
      const Line* lines = matrix_.slab_lines(strip, slab);
      const int depth = matrix_.slab_depth(slab);
      Multiplier::multiply({operands_ + index(slab, first) * kStride, kStride, rows, &lines, 1,
                            depth, part[0], kStrip, lines + kSlab});
      const float* column_scales = matrix_.slab_scales(strip, slab);
      for (int row = 0; row < rows; row++) {
        const Floats row_scale = splat(scales_[index(slab, first + row)]);
        for (int i = 0; i < kStrip; i += kLanes)
          store(total[row] + i,
                multiply_add(load(part[row] + i) * row_scale, load(column_scales + i),
                             slab ? load(total[row] + i) : Floats{}));
      }
    }
    for (int row = 0; row < rows; row++) finish(total[row], strip, out_[first + row]);
  }

  void finish(const float* sums, int strip, float* out) const {
    if (matrix_.gated) {
      for (int i = 0; i < kPanel; i += kLanes)
        store(out + strip * kPanel + i, silu(load(sums + i)) * load(sums + kPanel + i));
      return;
    }
    for (int i = 0; i < kStrip; i += kLanes) {
      const Floats bias = matrix_.bias ? load(matrix_.bias + strip * kStrip + i) : Floats{};
      store(out + strip * kStrip + i, load(sums + i) + bias);
    }
  }

  const Matrix& matrix_;
  const Rows& in_;
  Rows& out_;
  Value* const operands_;  // [slab][row][kStride]
  float* const scales_;    // [slab][row]
};

}  // namespace
}  // namespace stoker

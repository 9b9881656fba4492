// The sums of a linear layer whose weights are quantised.
//
// A row or two read the weights straight from their planes. For more, each run is first spread out
// to whole bytes in the L1 cache. The arithmetic is the same both ways.
#pragma once

#include "block_reader.h"
#include "byte_rows.h"
#include "linear.h"

namespace stoker {
namespace {

template <class Multiplier, BlockLayout kLayout>
class QuantizedSums {
  using Dot = typename Multiplier::Dot;
  using Reader = BlockReader<kLayout>;
  static constexpr bool kTight = Dot::kNarrow && kLayout.zero == 128;
  static constexpr bool kStarts = !Dot::kNarrow || kLayout.zero != 0;  // else sums start at 0
  static constexpr int kGroups = kTight || kLayout.scales_halves() ? 2 : 1;
  static constexpr int kGroup = kBlockDepth / kGroups, kSteps = kBlockSteps / kGroups;
  static constexpr int kVectors = kStrip / kLanes;
  static constexpr int kAhead = 9 << 10;  // bytes to prefetch: more than any run

 public:
  static constexpr int kRows = Multiplier::kRows;

  QuantizedSums(Workspace& work, const Matrix& matrix, const Rows& in)
      : matrix_(matrix),
        in_(in),
        operands_(work.operands.reserve<ByteRun>(size_t(matrix.runs()) * in.count + kSpareRows)),
        scales_(work.scales.reserve<float>(in.count)) {}

  int band_rows() const { return kMostBandRows; }

  void encode(int row) const {
    const int depth = matrix_.depth;
    float* x = thread_scratch().reserve<float>(depth + depth / kGroup);
    std::fill_n(x, matrix_.lead, 0.0f);
    const float* from = in_[row];
    float* to = x + matrix_.lead;
    if (matrix_.order.empty()) to = std::copy_n(from, in_.width, to);
    for (const int column : matrix_.order) *to++ = column < 0 ? 0 : from[column];
    std::fill(to, x + depth, 0.0f);
    scales_[row] = encode_bytes<Dot, kGroup, kTight>(x, depth, kLayout.zero, x + depth,
                                                     operands_ + row, in_.count);
  }

  void multiply(int strip, int first, int rows, float (*total)[kStrip]) const {
    std::fill_n(total[0], rows * kStrip, 0.0f);
    const uint8_t* data = matrix_.run_data(strip, 0);
    for (int run = 0; run < matrix_.runs(); run++, data += kLayout.run_bytes()) {
      const ByteRun* left = operands_ + size_t(run) * in_.count + first;
      const int blocks = matrix_.run_blocks(run);
      if (rows == 1) {
        multiply_packed<1>(left, data, blocks, total);
      } else if (rows == 2) {
        multiply_packed<2>(left, data, blocks, total);
      } else {
        multiply_spread(left, rows, data, blocks, total);
      }
      if constexpr (kLayout.has_offsets()) add_offsets(left, rows, data, blocks, total);
    }
    for (int i = 0; i < kStrip; i += kLanes) {
      const Floats gain = matrix_.gains ? load(matrix_.gains + strip * kStrip + i) : splat(1);
      for (int row = 0; row < rows; row++)
        store(total[row] + i, load(total[row] + i) * scales_[first + row] * gain);
    }
  }

 private:
  template <int kCount>
  static void multiply_packed(const ByteRun* left, const uint8_t* run, int blocks,
                              float (*__restrict total)[kStrip]) {
    constexpr int kLines = divide_up(kLayout.run_bytes(), kRunBlocks * kVectors * sizeof(Line));
    constexpr int kStride = divide_up(kLayout.run_bytes(), kRunBlocks * kVectors);
    const uint8_t* upcoming = run + kAhead;
    for (int block = 0; block < blocks; block++)
      for (int i = 0; i < kStrip; i += kLanes, upcoming += kStride) {
#pragma GCC unroll 16
        for (int line = 0; line < kLines; line++)
          __builtin_prefetch(upcoming + line * sizeof(Line), 0, 2);
        const Reader reader(run, block, i);
#pragma GCC unroll 2
        for (int half = 0; half < kGroups; half++) {
          const size_t group = block * kGroups + half;
          Words sums[kCount];
#pragma GCC unroll 2
          for (int r = 0; r < kCount; r++)
            sums[r] = kStarts ? repeat(left[r].starts + group) : Words{};
#pragma GCC unroll 8
          for (int step = 0; step < kSteps; step++) {
            const Words codes = reader.codes(half * kSteps + step);
#pragma GCC unroll 2
            for (int r = 0; r < kCount; r++)
              sums[r] = Dot::add(sums[r],
                                 repeat(left[r].codes + group * kGroup + step * kStepDepth), codes);
          }
          const Floats scale = reader.scale(half);
#pragma GCC unroll 2
          for (int r = 0; r < kCount; r++)
            store(total[r] + i, multiply_add(Dot::scale(sums[r], repeat(left[r].factors + group)),
                                             scale, load(total[r] + i)));
        }
      }
  }

  static void multiply_spread(const ByteRun* left, int rows, const uint8_t* run, int blocks,
                              float (*total)[kStrip]) {
    alignas(64) uint8_t bytes[kRunBlocks][kBlockSteps][kPlaneBytes];
    alignas(64) float scales[kRunBlocks * kGroups][kStrip];
    for (int block = 0; block < blocks; block++)
      for (int i = 0; i < kStrip; i += kLanes) {
        const Reader reader(run, block, i);
#pragma GCC unroll 2
        for (int half = 0; half < kGroups; half++)
          store(scales[block * kGroups + half] + i, reader.scale(half));
        if (kLayout.bits == 8) continue;
#pragma GCC unroll 8
        for (int step = 0; step < kBlockSteps; step++)
          store(bytes[block][step] + i * kStepDepth, reader.codes(step));
      }
    ByteProduct product{left,
                        rows,
                        blocks,
                        bytes[0][0],
                        sizeof bytes[0],
                        scales,
                        total,
                        run + kAhead,
                        kLayout.header_bytes() + blocks * kLayout.block_bytes()};
    if (kLayout.bits == 8)
      product.right = run + kScaleBytes, product.block_stride = kLayout.block_bytes();
    Multiplier::template multiply<kGroup, kStarts>(product);
  }

  static void add_offsets(const ByteRun* left, int rows, const uint8_t* run, int blocks,
                          float (*total)[kStrip]) {
    constexpr int kAll = kRunBlocks * kGroups;
    const int groups = kLayout.units() ? kAll : blocks * kGroups;  // units come in whole runs
    Floats offsets[kAll][kVectors] = {};
    for (int v = 0; v < kVectors; v++)
#pragma GCC unroll 8
      for (int group = 0; group < groups; group++)
        offsets[group][v] = Reader(run, group / kGroups, v * kLanes).offset(group % kGroups);
    for (int row = 0; row < rows; row++) {
      Floats sums[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; v++) sums[v] = load(total[row] + v * kLanes);
#pragma GCC unroll 8
      for (int group = 0; group < groups; group++)
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; v++)
          sums[v] = multiply_add(splat(left[row].sums[group]), offsets[group][v], sums[v]);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; v++) store(total[row] + v * kLanes, sums[v]);
    }
  }

  const Matrix& matrix_;
  const Rows& in_;
  ByteRun* const operands_;  // [run][row]
  float* const scales_;      // [row]
};

template <class Multiplier, size_t kIndex = 0>
void quantized_linear(Workspace& work, const Matrix& matrix, const Rows& in, Rows& out) {
  if (*matrix.layout == kLayouts[kIndex])
    return linear<QuantizedSums<Multiplier, kLayouts[kIndex]>>(work, matrix, in, out);
  if constexpr (kIndex + 1 < std::size(kLayouts))
    quantized_linear<Multiplier, kIndex + 1>(work, matrix, in, out);
}

}  // namespace
}  // namespace stoker

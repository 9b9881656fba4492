// The sums of a linear layer whose weights are quantised. Each run of a strip is spread out to whole
// bytes in the L1 cache, so that one product serves every type.
#pragma once

#include "byte_rows.h"
#include "linear.h"

namespace stoker {
namespace {

template <int kBits>
void spread_codes(const uint8_t* planes, uint8_t* out) {
  for (int i = 0; i < kPlaneBytes; i += sizeof(Words)) {
    Words packed[kBits];
#pragma GCC unroll 8
    for (int plane = 0; plane < kBits; plane++) packed[plane] = load<Words>(planes + plane * kPlaneBytes + i);
#pragma GCC unroll 8
    for (int step = 0; step < kBlockSteps; step++) {
      Words codes{};
      each_piece<kBits>(step, [&](int plane, int in_plane, int in_code, uint32_t mask) {
        codes |= packed[plane] >> (in_plane - in_code) & mask << in_code;
      });
      store(out + step * kPlaneBytes + i, codes);
    }
  }
}

template <class Multiplier>
class QuantizedSums {
  using Dot = typename Multiplier::Dot;

 public:
  static constexpr int kRows = Multiplier::kRows;

  QuantizedSums(Workspace& work, const Matrix& matrix, const Rows& in)
      : matrix_(matrix),
        layout_(*matrix.layout),
        in_(in),
        tight_(Dot::kNarrow && layout_.bits == 8),
        small_groups_(tight_ || layout_.scaling == Scaling::kSubPerHalf),
        operands_(work.operands.reserve<ByteRun>(size_t(matrix.runs()) * in.count + kSpareRows)),
        scales_(work.scales.reserve<float>(in.count)) {}

  int band_rows() const { return kMostBandRows; }

  void encode(int row) const {
    const int depth = matrix_.depth;
    float* x = thread_scratch().reserve<float>(depth + depth / kSmallGroup);
    std::fill_n(x, matrix_.lead, 0.0f);
    std::fill(std::copy_n(in_[row], in_.width, x + matrix_.lead), x + depth, 0.0f);
    const auto encode = tight_          ? encode_bytes<Dot, kSmallGroup, Dot::kNarrow>
                        : small_groups_ ? encode_bytes<Dot, kSmallGroup, false>
                                        : encode_bytes<Dot, kBlockDepth, false>;
    scales_[row] = encode(x, depth, layout_.zero, x + depth, operands_ + row, in_.count);
  }

  void multiply(int strip, int first, int rows, float (*total)[kStrip]) const {
    alignas(64) uint8_t bytes[kRunBlocks][kBlockSteps * kPlaneBytes];
    alignas(64) float scales[kMostGroups][kStrip], offsets[kRunBlocks][kStrip];
    std::fill_n(total[0], rows * kStrip, 0.0f);
    const size_t block_bytes = layout_.block_bytes(), header_bytes = layout_.header_bytes();
    const uint8_t* data = matrix_.run_data(strip, 0);
    for (int run = 0; run < matrix_.runs(); run++) {
      const int blocks = matrix_.run_blocks(run), size = header_bytes + blocks * block_bytes;
      const uint8_t* planes = data + header_bytes + kScaleBytes;
      ByteProduct product{operands_ + size_t(run) * in_.count + first, rows, blocks, planes,
                          block_bytes, scales, total, data + kAhead, size};
      read_scales(data, blocks, scales, offsets);
      if (layout_.bits < 8) {
        with_bits(layout_.bits, [&](auto bits) {
          for (int block = 0; block < blocks; block++) spread_codes<bits>(planes + block * block_bytes, bytes[block]);
        });
        product.right = bytes[0], product.block_stride = sizeof bytes[0];
      }
      if (small_groups_) {
        Multiplier::template multiply<kSmallGroup, true>(product);
      } else if (layout_.zero) {
        Multiplier::template multiply<kBlockDepth, true>(product);
      } else {
        Multiplier::template multiply<kBlockDepth, false>(product);
      }
      if (layout_.scaling == Scaling::kSubAndMin) add_offsets(product, offsets);
      data += size;
    }
    for (int row = 0; row < rows; row++)
      for (int i = 0; i < kStrip; i += kLanes) store(total[row] + i, load(total[row] + i) * scales_[first + row]);
  }

 private:
  static constexpr int kAhead = 12 << 10;  // bytes: more than any run

  void read_scales(const uint8_t* run, int blocks, float (*scales)[kStrip], float (*offsets)[kStrip]) const {
    const BlockLayout layout = layout_;
    const bool small_groups = small_groups_;
    for (int i = 0; i < kStrip; i += kLanes) {
      const Floats unit = load_halves(run + 2 * i), offset_unit = load_halves(run + kScaleBytes + 2 * i);
      const uint8_t* block = run + layout.header_bytes();
      for (int index = 0; index < blocks; index++, block += layout.block_bytes()) {
        if (layout.scaling == Scaling::kHalf) {
          const Floats scale = load_halves(block + 2 * i);
          store(scales[index << small_groups] + i, scale);
          if (small_groups) store(scales[2 * index + 1] + i, scale);
          continue;
        }
        const Floats scale = unit * to_floats(load_bytes(block + i));
        const Floats second = to_floats(load_bytes(block + kStrip + i));
        store(scales[index << small_groups] + i, scale);
        if (layout.scaling == Scaling::kSubPerHalf) {
          store(scales[2 * index + 1] + i, unit * second);
        } else {
          store(offsets[index] + i, scale * float(layout.zero) - offset_unit * second);
        }
      }
    }
  }

  // The types that have offsets come in whole runs.
  static void add_offsets(const ByteProduct& product, const float (*offsets)[kStrip]) {
    for (int i = 0; i < kStrip; i += kLanes) {
      Floats own[kRunBlocks];
#pragma GCC unroll 8
      for (int block = 0; block < kRunBlocks; block++) own[block] = load(offsets[block] + i);
      float* total = product.total[0] + i;
      for (const ByteRun *row = product.left, *end = row + product.rows; row != end; row++, total += kStrip) {
        Floats sum = load(total);
#pragma GCC unroll 8
        for (int block = 0; block < kRunBlocks; block++) sum = multiply_add(splat(row->block_sums[block]), own[block], sum);
        store(total, sum);
      }
    }
  }

  const Matrix& matrix_;
  const BlockLayout layout_;
  const Rows& in_;
  const bool tight_, small_groups_;
  ByteRun* const operands_;  // [run][row]
  float* const scales_;      // [row]
};

}  // namespace
}  // namespace stoker

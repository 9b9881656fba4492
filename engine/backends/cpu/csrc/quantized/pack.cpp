#include "pack.h"

namespace stoker {
namespace {

uint32_t& word(uint8_t* first_plane, int plane, int column) {
  return reinterpret_cast<uint32_t*>(first_plane + plane * kPlaneBytes)[column];
}

uint16_t& half(uint8_t* scales, int index) { return reinterpret_cast<uint16_t*>(scales)[index]; }

template <int kBits>
void put_codes(const uint8_t* codes, uint8_t* first_plane, int column) {
  uint32_t steps[kBlockSteps], planes[kBits] = {};
  std::memcpy(steps, codes, sizeof steps);
#pragma GCC unroll 8
  for (int step = 0; step < kBlockSteps; step++)
    each_piece<kBits>(step, [&](int plane, int in_plane, int in_code, uint32_t mask) {
      planes[plane] |= (steps[step] >> in_code & mask) << in_plane;
    });
  for (int plane = 0; plane < kBits; plane++) word(first_plane, plane, column) = planes[plane];
}

template <int kBits>
void get_codes(uint8_t* first_plane, int column, uint8_t* codes) {
  uint32_t steps[kBlockSteps] = {};
  for (int step = 0; step < kBlockSteps; step++)
    each_piece<kBits>(step, [&](int plane, int in_plane, int in_code, uint32_t mask) {
      steps[step] |= (word(first_plane, plane, column) >> in_plane & mask) << in_code;
    });
  std::memcpy(codes, steps, sizeof steps);
}

void put_run(const ColumnRun& from, const BlockLayout& layout, int blocks, uint8_t* run,
             int column) {
  const bool is_fp4 = layout.scaling == Scaling::kFp4;
  for (int unit = 0; !is_fp4 && unit < layout.header_bytes() / kScaleBytes; unit++)
    half(run, unit * kStrip + column) = from.units[unit];
  for (int index = 0; index < blocks; index++) {
    uint8_t* block = run + layout.header_bytes() + index * layout.block_bytes();
    if (layout.scaling == Scaling::kHalf) {
      half(block, column) = from.halves[index];
    } else if (is_fp4) {
      run[index * kStrip + column] = from.subs[index][0];
    } else {
      block[column] = from.subs[index][0];
      block[kStrip + column] = from.subs[index][1];
    }
    with_bits(layout.bits, [&](auto bits) {
      put_codes<bits>(from.codes[index], block + layout.scale_bytes(), column);
    });
  }
}

void get_block(const BlockLayout& layout, uint8_t* run, int index, int column, float* out) {
  uint8_t* block = run + layout.header_bytes() + index * layout.block_bytes();
  uint8_t codes[kBlockDepth];
  with_bits(layout.bits,
            [&](auto bits) { get_codes<bits>(block + layout.scale_bytes(), column, codes); });
  const float unit = from_half(half(layout.scaling == Scaling::kHalf ? block : run, column));
  for (int i = 0; i < kBlockDepth; i++) {
    if (layout.scaling == Scaling::kHalf) {
      out[i] = unit * (codes[i] - layout.zero);
    } else if (layout.scaling == Scaling::kFp4) {
      const float scale = std::bit_cast<float>(run[index * kStrip + column] << 23);
      out[i] = scale * (kFp4Codes[codes[i]] - layout.zero);
    } else if (layout.scaling == Scaling::kSubAndMin) {
      out[i] = unit * block[column] * codes[i] -
               from_half(half(run, kStrip + column)) * block[kStrip + column];
    } else {
      out[i] =
          unit * int8_t(block[2 * i / kBlockDepth * kStrip + column]) * (codes[i] - layout.zero);
    }
  }
}

}  // namespace

void pack_quantized_strip(const Sources& sources, const GgufType& type, const Matrix& matrix,
                          int strip) {
  const bool rounds = sources.of_floats();
  for (int column = 0; column < kStrip; column++) {
    const uint8_t* data = matrix.source_column(sources, strip, column);
    if (!data) continue;  // its scales stay zero
    for (int run = 0; run < matrix.runs(); run++) {
      ColumnRun decoded;
      const int blocks = matrix.run_blocks(run);
      for (int block = 0; block < blocks; block += type.depth / kBlockDepth) {
        const int first = run * kRun + block * kBlockDepth;
        if (rounds) {
          float values[kBlockDepth];
          sources.read(data, first, kBlockDepth, values);
          quantize_block(values, block, decoded);
        } else {
          type.read(data + size_t(first / type.depth) * type.bytes, block, decoded);
        }
      }
      put_run(decoded, type.layout, blocks, matrix.run_data(strip, run), column);
    }
  }
}

void unpack_quantized_column(const Matrix& matrix, int column, float* out) {
  for (int run = 0; run < matrix.runs(); run++)
    for (int block = 0; block < matrix.run_blocks(run); block++, out += kBlockDepth)
      get_block(*matrix.layout, matrix.run_data(column / kStrip, run), block, column % kStrip, out);
}

}  // namespace stoker

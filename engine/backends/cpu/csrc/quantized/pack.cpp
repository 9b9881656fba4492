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
  for (int unit = 0; unit < layout.units(); unit++)
    half(run, unit * kStrip + column) = from.units[unit];
  for (int index = 0; index < blocks; index++) {
    uint8_t* block = run + layout.header_bytes() + index * layout.block_bytes();
    if (layout.has_header_subs()) run[layout.header_subs(index) + column] = from.subs[index][0];
    if (layout.has_halves()) {
      half(block, column) = from.halves[index];
    } else if (layout.scale_bytes()) {
      block[column] = from.subs[index][0];
      block[kStrip + column] = from.subs[index][1];
    }
    with_bits(layout.bits, [&](auto bits) {
      put_codes<bits>(from.codes[index], block + layout.scale_bytes(), column);
    });
  }
}

// The scale of a half of a block, and if it has offsets, what is taken from its product with a
// code.
std::pair<float, float> get_scale(const BlockLayout& layout, uint8_t* run, int index, int column,
                                  int which) {
  uint8_t* block = run + layout.header_bytes() + index * layout.block_bytes();
  const auto unit = [&](int n) { return from_half(half(run, n * kStrip + column)); };
  const uint8_t in_header = run[layout.header_subs(index) + column],
                sub = block[which * kStrip + column];
  const float own = from_half(half(block, column));
  switch (layout.scaling) {
    case Scaling::kHalfAndZero:
      return {own, own * (layout.zero - int8_t(in_header))};
    case Scaling::kSubAndMin:
      return {unit(0) * block[column], unit(1) * block[kStrip + column]};
    case Scaling::kNibblesPerHalf:
      return {unit(0) * (sub & 15), unit(1) * (sub >> 4)};
    case Scaling::kPower:
      return {std::bit_cast<float>(in_header << 23), 0};
    case Scaling::kSub:
      return {unit(0) * int8_t(in_header), 0};
    case Scaling::kSubPerHalf:
      return {unit(0) * int8_t(sub), 0};
    case Scaling::kFloatPerHalf:
      return {from_half(sub << 7) * 128, 0};
    default:
      return {own, 0};
  }
}

void get_block(const BlockLayout& layout, uint8_t* run, int index, int column, float* out) {
  uint8_t* block = run + layout.header_bytes() + index * layout.block_bytes();
  uint8_t codes[kBlockDepth];
  with_bits(layout.bits,
            [&](auto bits) { get_codes<bits>(block + layout.scale_bytes(), column, codes); });
  if (layout.codebook != Codebook::kNone)
    for (uint8_t& code : codes) code = kCodebooks[int(layout.codebook)][code];
  for (int which = 0; which < 2; which++) {
    const auto [scale, minimum] = get_scale(layout, run, index, column, which);
    for (int i = which * kBlockDepth / 2, end = i + kBlockDepth / 2; i < end; i++)
      out[i] = layout.has_offsets() ? scale * codes[i] - minimum : scale * (codes[i] - layout.zero);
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

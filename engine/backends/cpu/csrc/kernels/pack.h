// Moves weights into and out of a Matrix's panels.
#pragma once

#include "formats.h"

namespace stoker {
namespace {

// One slab of one column, with zeros beyond the source's edges.
inline void read_slab(const Source& source, int column, int slab, float* out) {
  const int first = slab * kSlab;
  const int count = column < source.columns ? std::min(source.depth - first, kSlab) : 0;
  const int64_t offset = column * source.stride + first;
  if (source.is_float) {
    std::copy_n(static_cast<const float*>(source.data) + offset, count, out);
  } else {
    const uint16_t* values = static_cast<const uint16_t*>(source.data) + offset;
    for (int i = 0; i < count; i++) out[i] = Bf16::decode(values[i]);
  }
  std::fill(out + count, out + kSlab, 0.0f);
}

template <class Format>
void pack_strip(const Source& weight, const Source* up, const Matrix& matrix, int strip) {
  alignas(64) float floats[kSlab];
  alignas(64) uint16_t encoded[kPanel][kSlab];
  for (int panel = 0; panel < 2; panel++) {
    const Source& source = up && panel ? *up : weight;
    const int first = up ? strip * kPanel : strip * kStrip + panel * kPanel;
    for (int slab = 0; slab < matrix.slabs(); slab++) {
      const int depth = matrix.slab_depth(slab);
      float* scales = matrix.slab_scales(strip, slab) + panel * kPanel;
      for (int column = 0; column < kPanel; column++) {
        read_slab(source, first + column, slab, floats);
        scales[column] = Format::encode(floats, depth, encoded[column]);
      }
      Line* lines = matrix.slab_lines(strip, slab) + panel * depth / 2;
      for (int pair = 0; pair < depth / 2; pair++)
        for (int column = 0; column < kPanel; column++)
          std::memcpy(lines[pair].values[column], &encoded[column][2 * pair], sizeof(uint32_t));
    }
  }
}

template <class Format>
void pack(Pool& pool, const Source& weight, const Source* up, Matrix& matrix) {
  pool.each(matrix.strips, [&](int strip) { pack_strip<Format>(weight, up, matrix, strip); });
}

// An embedding is a column of the packed matrix, so tied weights are held once.
template <class Format>
void unpack_column(const Matrix& matrix, int column, float* out) {
  const int strip = column / kStrip, panel = column % kStrip / kPanel;
  for (int slab = 0; slab < matrix.slabs(); slab++) {
    const int depth = matrix.slab_depth(slab);
    const float scale = matrix.slab_scales(strip, slab)[column % kStrip];
    const Line* lines = matrix.slab_lines(strip, slab) + panel * depth / 2;
    for (int i = 0; i < depth; i++)
      *out++ = scale * Format::decode(lines[i / 2].values[column % kPanel][i % 2]);
  }
}

}  // namespace
}  // namespace stoker

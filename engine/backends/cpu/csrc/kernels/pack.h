// Moves weights into and out of a 16-bit Matrix's panels.
#pragma once

#include "formats.h"

namespace stoker {
namespace {

template <class Format>
void pack_strip(const Sources& sources, const Matrix& matrix, int strip) {
  alignas(64) float floats[kSlab];
  alignas(64) uint16_t encoded[kPanel][kSlab];
  for (int panel = 0; panel < 2; panel++) {
    for (int slab = 0; slab < matrix.slabs(); slab++) {
      const int depth = matrix.slab_depth(slab);
      float* scales = matrix.slab_scales(strip, slab) + panel * kPanel;
      for (int column = 0; column < kPanel; column++) {
        sources.read(matrix.source_column(sources, strip, panel * kPanel + column), slab * kSlab,
                     depth, floats);
        scales[column] = encode<Format>(floats, depth, encoded[column]);
      }
      Line* lines = matrix.slab_lines(strip, slab) + panel * depth / 2;
      for (int pair = 0; pair < depth / 2; pair++)
        for (int column = 0; column < kPanel; column++)
          std::memcpy(lines[pair].values[column], &encoded[column][2 * pair], sizeof(uint32_t));
    }
  }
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

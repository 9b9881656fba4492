// How activations, weights and the KV pool lie in memory.
//
// The right-hand side of every product, be it weights, keys or values, is cut into panels of 16
// columns. A panel is a run of cache lines, one for each pair of depths:
//
//   line p:  | w[2p][0] w[2p+1][0] | w[2p][1] w[2p+1][1] | ... | w[2p][15] w[2p+1][15] |
//
// That is the operand order of vpmaddwd, vdpbf16ps and AMX alike. Two panels make a strip, the 32
// columns that one product computes.
#pragma once

#include <cstdint>
#include <cstring>

#include "memory.h"

namespace stoker {

constexpr int kPanel = 16;
constexpr int kStrip = 2 * kPanel;
constexpr int kSlab = 512;      // depths of a strip that are multiplied in one go
constexpr int kPageSize = 32;   // tokens, so that a page of keys is one strip
constexpr int kSpareRows = 32;  // AMX reads and writes whole tiles, past the last row

struct alignas(64) Line {
  uint16_t values[kPanel][2];
};

// Activations, float [count][width]. Rows are padded to whole strips.
class Rows {
 public:
  explicit Rows(int width) : width(width), stride(round_up(width, kStrip)) {}

  void resize(int rows) {
    memory_.reserve<float>(size_t(rows + 1) * stride);
    count = rows;
  }
  float* operator[](size_t row) const { return memory_.data<float>() + row * stride; }

  const int width, stride;
  int count = 0;

 private:
  Memory memory_;
};

// A weight as the checkpoint has it, [columns][depth] in bf16 or float.
struct Source {
  const void* data;
  bool is_float;
  int columns, depth;
  int64_t stride;
};

// Packed weights, [strip][slab][panel][line]: the order in which a product reads them.
// In a gated matrix each strip is a panel of the gate beside the same panel of the up projection.
struct Matrix {
  int strips;
  int depth;  // padded to a multiple of kStrip
  bool gated;
  Line* lines;
  float* scales;  // [strip][slab][kStrip]
  float* bias;    // [strip][kStrip], or null

  int slabs() const { return divide_up(depth, kSlab); }
  int slab_depth(int slab) const { return slab + 1 < slabs() ? kSlab : depth - slab * kSlab; }
  Line* slab_lines(size_t strip, int slab) const { return lines + strip * depth + slab * kSlab; }
  float* slab_scales(size_t strip, int slab) const {
    return scales + (strip * slabs() + slab) * kStrip;
  }
};

// bf16 [layer][page][head][keys | values]. Keys are a strip with a column for each token. Values
// are dim / 16 panels whose depth is the page's tokens.
class KvPool {
 public:
  KvPool(int layers, int heads, int head_dim)
      : layers(layers), heads(heads), head_dim(head_dim), dim(round_up(head_dim, kStrip)) {}

  void allocate(int pages) {
    memory_.reserve<Line>(size_t(layers) * pages * heads * 2 * dim);
    pages_ = pages;
  }
  int pages() const { return pages_; }
  Line* keys(size_t layer, int page, int head) const {
    return memory_.data<Line>() + ((layer * pages_ + page) * heads + head) * 2 * dim;
  }
  Line* values(int layer, int page, int head) const { return keys(layer, page, head) + dim; }
  // One token's channel in a head's page.
  uint16_t& key(Line* keys, unsigned token, unsigned i) const {
    return keys[token / kPanel * (dim / 2) + i / 2].values[token % kPanel][i % 2];
  }
  uint16_t& value(Line* values, unsigned token, unsigned i) const {
    return values[i / kPanel * (kPageSize / 2) + token / 2].values[i % kPanel][token % 2];
  }
  void copy_page(int source, int destination) {
    for (int layer = 0; layer < layers; layer++)
      std::memmove(keys(layer, destination, 0), keys(layer, source, 0),
                   sizeof(Line) * heads * 2 * dim);
  }

  const int layers, heads, head_dim;
  const int dim;  // head_dim padded with zeros; also the lines in a page of keys or of values

 private:
  Memory memory_;
  int pages_ = 0;
};

}  // namespace stoker

// The pages of keys and values.
#pragma once

#include "layout.h"

namespace stoker {

// [layer][page][head][keys | values]. Keys are a strip with a column for each token. Values are
// dim / 16 panels whose depth is the page's tokens.
//
// A number is bf16. In a pool of bytes it is an int8 in the same place of a line half as long, and
// the keys and the values each end with a line of every token's largest magnitude, in bf16.
class KvPool {
 public:
  static constexpr int kLargestByte = 127;
  enum Part { kKeys, kValues };

  KvPool(int layers, int heads, int head_dim, bool of_bytes)
      : layers(layers),
        heads(heads),
        head_dim(head_dim),
        dim(round_up(head_dim, kStrip)),
        of_bytes(of_bytes),
        part_lines(of_bytes ? dim / 2 + 1 : dim) {}

  void allocate(int pages) {
    memory_.reserve<Line>(size_t(layers) * pages * heads * 2 * part_lines);
    pages_ = pages;
  }
  int pages() const { return pages_; }
  Line* lines(size_t layer, int page, int head, Part part) const {
    return memory_.data<Line>() + (((layer * pages_ + page) * heads + head) * 2 + part) * part_lines;
  }
  uint16_t* magnitudes(const Line* lines) const { return const_cast<Line*>(lines)[dim / 2].values[0]; }

  // One token's head_dim numbers, in bf16. What `get` gives, `put` stores exactly as it was.
  void put(Line* lines, Part, int token, const uint16_t* from) const;
  void get(Line* lines, Part, int token, uint16_t* to) const;
  void copy_page(int source, int destination);

  const int layers, heads, head_dim;
  const int dim;  // head_dim padded with zeros
  const bool of_bytes;
  const int part_lines;

 private:
  template <class Visit>
  void each_place(Part, unsigned token, const Visit&) const;

  Memory memory_;
  int pages_ = 0;
};

}  // namespace stoker

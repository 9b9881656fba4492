// The pages of keys and values.
#pragma once

#include "layout.h"

namespace stoker {

// [layer][page][head][keys | values]. Keys are a strip with a column for each token. Values are
// dim / 16 panels whose depth is the page's tokens.
//
// Integers have a unit for each token: the keys and the values then each end with a line of the
// tokens' ranges, in bf16. Bytes take half the lines, with four depths in a word where 16-bit
// numbers have two. A key's are unsigned, since VNNI wants one side so and queries are signed.
class KvPool {
 public:
  enum Format {
    kBf16,
    kShorts,  // the range is the power of two above the token's largest magnitude
    kBytes,   // it is that magnitude
  };
  enum Part { kKeys, kValues };
  static constexpr int kShortLimit = 1 << 14, kByteLimit = 127;  // the code of a range
  static constexpr int kKeyZero = 128;                           // the byte of a key's 0

  KvPool(int layers, int heads, int head_dim, Format format)
      : layers(layers),
        heads(heads),
        head_dim(head_dim),
        dim(round_up(head_dim, kStrip)),
        format(format),
        part_lines((format == kBytes ? dim / 2 : dim) + (format != kBf16)) {}

  void allocate(int pages) {
    memory_.reserve<Line>(size_t(layers) * pages * heads * 2 * part_lines);
    pages_ = pages;
  }
  int pages() const { return pages_; }
  Line* lines(size_t layer, int page, int head, Part part) const {
    return memory_.data<Line>() +
           (((layer * pages_ + page) * heads + head) * 2 + part) * part_lines;
  }
  uint16_t* ranges(const Line* lines) const {
    return const_cast<Line*>(lines)[part_lines - 1].values[0];
  }
  float limit() const { return format == kBytes ? kByteLimit : kShortLimit; }
  int zero(Part part) const { return format == kBytes && part == kKeys ? kKeyZero : 0; }

  // One token's head_dim numbers, in bf16. What `get` gives, `put` stores exactly as it was.
  void put(Line* lines, Part, int token, const uint16_t* from) const;
  void get(Line* lines, Part, int token, uint16_t* to) const;
  void copy_page(int source, int destination);

  const int layers, heads, head_dim;
  const int dim;  // head_dim padded with zeros
  const Format format;
  const int part_lines;

 private:
  Memory memory_;
  int pages_ = 0;
};

}  // namespace stoker

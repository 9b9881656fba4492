// One layer's keys and values, in the pool's pages.
#pragma once

#include "layout.h"

namespace stoker {

// Pages of one size, whose layers lie end to end. engine/cache/spec.py says what else they hold.
struct PagePool {
  Memory memory;
  size_t page_lines = 0;
  int pages = 0;
};

// A layer's part of a page is [head][keys | values]. Keys are a strip with a column for each token.
// Values are dim / 16 panels whose depth is the page's tokens.
//
// Integers have a unit for each token: the keys and the values then each end with a line of the
// tokens' ranges, in bf16. Bytes take half the lines, with four depths in a word where 16-bit
// numbers have two. A key's are unsigned, since VNNI wants one side so and queries are signed.
class KvCache {
 public:
  enum Format {
    kBf16,
    kShorts,  // the range is the power of two above the token's largest magnitude
    kBytes,   // it is that magnitude
  };
  enum Part { kKeys, kValues };
  static constexpr int kShortLimit = 1 << 14, kByteLimit = 127;  // the code of a range
  static constexpr int kKeyZero = 128;                           // the byte of a key's 0

  KvCache(const PagePool& pool, int table, size_t first_line, int heads, int head_dim,
          Format format)
      : table(table),
        heads(heads),
        head_dim(head_dim),
        dim(round_up(head_dim, kStrip)),
        format(format),
        part_lines((format == kBytes ? dim / 2 : dim) + (format != kBf16)),
        pool_(pool),
        first_line_(first_line) {}

  Line* lines(size_t page, int head, Part part) const {
    return pool_.memory.data<Line>() + page * pool_.page_lines + first_line_ +
           (head * 2 + part) * part_lines;
  }
  size_t token_values() const { return 2 * heads * head_dim; }
  uint16_t* ranges(const Line* lines) const {
    return const_cast<Line*>(lines)[part_lines - 1].values[0];
  }
  float limit() const { return format == kBytes ? kByteLimit : kShortLimit; }
  int zero(Part part) const { return format == kBytes && part == kKeys ? kKeyZero : 0; }

  // One token's head_dim numbers, in bf16. What `get` gives, `put` stores exactly as it was.
  void put(Line* lines, Part, int token, const uint16_t* from) const;
  void get(Line* lines, Part, int token, uint16_t* to) const;

  const int table, heads, head_dim;
  const int dim;  // head_dim padded with zeros
  const Format format;
  const int part_lines;

 private:
  const PagePool& pool_;
  const size_t first_line_;
};

}  // namespace stoker

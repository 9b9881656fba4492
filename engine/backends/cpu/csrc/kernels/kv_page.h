// A page's keys or values as the products read them, in 16 bits whatever the pool holds.
#pragma once

#include "vector.h"

namespace stoker {
namespace {

// If the pool holds integers, `units` gets each token's. Bytes are widened into `room`, to shorts
// or to the bf16 of the same whole numbers.
template <bool kToShorts>
const Line* read_page(const KvPool& kv, const Line* lines, Line* room, float* units) {
  if (kv.format == KvPool::kBf16) return lines;
  for (int i = 0; i < kPageSize; i += kLanes)
    store(units + i, Floats(load_shorts(kv.ranges(lines) + i) << 16) * (1 / kv.limit()));
  if (kv.format == KvPool::kShorts) return lines;
  const uint16_t* pairs = lines->values[0];
  uint32_t* out = reinterpret_cast<uint32_t*>(room);
  for (int i = 0, count = kv.dim * kPanel; i < count; i += kLanes) {
    const Ints pair = load_shorts(pairs + i);
    if (kToShorts) {
      store(out + i, Shorts(pair << 16 | (pair << 8 & 0xFFFF)) >> 8);
    } else {
      store(out + i, Words(to_floats(pair << 24 >> 24)) >> 16 | Words(to_floats(pair >> 8)));
    }
  }
  return room;
}

}  // namespace
}  // namespace stoker

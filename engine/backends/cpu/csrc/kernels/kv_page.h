// A page's keys or values as the products read them, which is bf16 whatever the pool holds.
#pragma once

#include "vector.h"

namespace stoker {
namespace {

// Bytes become the bf16 of the same whole numbers in `room`, and `units` gets each token's unit.
inline const Line* read_page(const KvPool& kv, const Line* lines, Line* room, float* units) {
  if (!kv.of_bytes) return lines;
  const uint16_t* pairs = lines->values[0];
  uint32_t* out = reinterpret_cast<uint32_t*>(room);
  for (int i = 0, count = kv.dim * kPanel; i < count; i += kLanes) {
    const Ints pair = load_shorts(pairs + i);
    store(out + i, Words(to_floats(pair << 24 >> 24)) >> 16 | Words(to_floats(pair >> 8)));
  }
  for (int i = 0; i < kPageSize; i += kLanes)
    store(units + i, Floats(load_shorts(kv.magnitudes(lines) + i) << 16) * (1.0f / KvPool::kLargestByte));
  return room;
}

}  // namespace
}  // namespace stoker

#include "kv_pool.h"

#include <algorithm>

namespace stoker {
namespace {

uint16_t to_bf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

}  // namespace

// Calls visit(channel, its place among the part's numbers).
template <class Visit>
void KvPool::each_place(Part part, unsigned token, const Visit& visit) const {
  const unsigned count = head_dim;
  if (part == kKeys) {
    const unsigned first = token / kPanel * dim * kPanel + token % kPanel * 2;
    for (unsigned i = 0; i < count; i += 2) visit(i, first + i * kPanel), visit(i + 1, first + i * kPanel + 1);
  } else {
    const unsigned first = token / 2 * kStrip + token % 2;
    for (unsigned i = 0; i < count; i++) visit(i, first + i / kPanel * kPanel * kPageSize + i % kPanel * 2);
  }
}

void KvPool::put(Line* lines, Part part, int token, const uint16_t* from) const {
  uint16_t* numbers = reinterpret_cast<uint16_t*>(lines);
  if (!of_bytes) return each_place(part, token, [=](unsigned i, unsigned place) { numbers[place] = from[i]; });
  int16_t largest = 0;  // compared as integers, among which NaN is the largest
  for (int i = 0; i < head_dim; i++) largest = std::max<int16_t>(largest, from[i] & 0x7FFF);
  if (from_bf16(largest) < 1e-30f) largest = 0;  // its inverse would overflow
  magnitudes(lines)[token] = largest;
  const float factor = largest ? kLargestByte / from_bf16(largest) : 0;
  int8_t* bytes = reinterpret_cast<int8_t*>(lines);
  each_place(part, token, [=](unsigned i, unsigned place) {
    bytes[place] = std::bit_cast<uint32_t>(from_bf16(from[i]) * factor + kRounder);
  });
}

// bf16 rounds by 2^-8 at most, which is under half a unit for every byte.
void KvPool::get(Line* lines, Part part, int token, uint16_t* to) const {
  const uint16_t* numbers = reinterpret_cast<uint16_t*>(lines);
  if (!of_bytes) return each_place(part, token, [=](unsigned i, unsigned place) { to[i] = numbers[place]; });
  const float unit = from_bf16(magnitudes(lines)[token]) / kLargestByte;
  const int8_t* bytes = reinterpret_cast<int8_t*>(lines);
  each_place(part, token, [=](unsigned i, unsigned place) { to[i] = to_bf16(bytes[place] * unit); });
}

void KvPool::copy_page(int source, int destination) {
  for (int layer = 0; layer < layers; layer++)
    std::memmove(lines(layer, destination, 0, kKeys), lines(layer, source, 0, kKeys),
                 sizeof(Line) * heads * 2 * part_lines);
}

}  // namespace stoker

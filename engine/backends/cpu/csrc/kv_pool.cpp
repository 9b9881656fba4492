#include "kv_pool.h"

#include <algorithm>

namespace stoker {
namespace {

constexpr int kInfinite = 0x7F80, kMantissa = 0x7F;  // of bf16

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
    for (unsigned i = 0; i < count; i += 2)
      visit(i, first + i * kPanel), visit(i + 1, first + i * kPanel + 1);
  } else {
    const unsigned first = token / 2 * kStrip + token % 2;
    for (unsigned i = 0; i < count; i++)
      visit(i, first + i / kPanel * kPanel * kPageSize + i % kPanel * 2);
  }
}

void KvPool::put(Line* lines, Part part, int token, const uint16_t* from) const {
  uint16_t* numbers = reinterpret_cast<uint16_t*>(lines);
  if (format == kBf16)
    return each_place(part, token, [=](unsigned i, unsigned place) { numbers[place] = from[i]; });
  int16_t range = 0;  // compared as integers, among which NaN is the largest
  for (int i = 0; i < head_dim; i++) range = std::max<int16_t>(range, from[i] & 0x7FFF);
  if (from_bf16(range) < 0x1p-100f) {
    range = 0;  // its inverse would overflow
  } else if (format == kShorts && range < kInfinite) {
    range = (range | kMantissa) + 1;
  }
  ranges(lines)[token] = range;
  const float factor = range ? limit() / from_bf16(range) : 0;
  const auto code = [=](unsigned i) {
    return std::bit_cast<uint32_t>(from_bf16(from[i]) * factor + kRounder);
  };
  if (format == kShorts)
    return each_place(part, token, [=](unsigned i, unsigned place) { numbers[place] = code(i); });
  int8_t* bytes = reinterpret_cast<int8_t*>(lines);
  each_place(part, token, [=](unsigned i, unsigned place) { bytes[place] = code(i); });
}

// A short has no more significant bits than the bf16 that it came from, so it is exact. A byte is
// rounded by 2^-8 of its value at most, which is under half a unit.
void KvPool::get(Line* lines, Part part, int token, uint16_t* to) const {
  const int16_t* numbers = reinterpret_cast<int16_t*>(lines);
  if (format == kBf16)
    return each_place(part, token, [=](unsigned i, unsigned place) { to[i] = numbers[place]; });
  const float unit = from_bf16(ranges(lines)[token]) / limit();
  if (format == kShorts)
    return each_place(part, token,
                      [=](unsigned i, unsigned place) { to[i] = to_bf16(numbers[place] * unit); });
  const int8_t* bytes = reinterpret_cast<int8_t*>(lines);
  each_place(part, token,
             [=](unsigned i, unsigned place) { to[i] = to_bf16(bytes[place] * unit); });
}

void KvPool::copy_page(int source, int destination) {
  for (int layer = 0; layer < layers; layer++)
    std::memmove(lines(layer, destination, 0, kKeys), lines(layer, source, 0, kKeys),
                 sizeof(Line) * heads * 2 * part_lines);
}

}  // namespace stoker

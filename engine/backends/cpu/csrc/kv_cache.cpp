#include "kv_cache.h"

#include <algorithm>
#include <functional>

namespace stoker {
namespace {

constexpr int kInfinite = 0x7F80, kMantissa = 0x7F;  // of bf16

uint16_t to_bf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// For the token's 32 channels from `first` on, calls copy(index, place in the pool, how many lie
// side by side there).
template <class Number, class Copy>
void each_place(Line* lines, KvCache::Part part, int dim, size_t token, size_t first,
                const Copy& copy) {
  constexpr int kWord = 4 / sizeof(Number);
  Number* numbers = reinterpret_cast<Number*>(lines);
  if (part == KvCache::kKeys) {
    numbers += (token / kPanel * dim + first) * kPanel + token % kPanel * kWord;
    for (int i = 0; i < kStrip; i += kWord) copy(i, numbers + i * kPanel, kWord);
  } else {
    numbers += first * kPageSize + token / kWord * kWord * kPanel + token % kWord;
#pragma GCC unroll 32
    for (int i = 0; i < kStrip; i++)
      copy(i, numbers + i / kPanel * kPanel * kPageSize + i % kPanel * kWord, 1);
  }
}

// encode(bf16) gives a number.
template <class Number, class Encode>
void put_as(const KvCache& kv, Line* lines, KvCache::Part part, int token, const uint16_t* from,
            Encode encode) {
  for (int first = 0; first < kv.head_dim; first += kStrip) {
    Number strip[kStrip] = {};
    for (int i = 0, count = std::min(kv.head_dim - first, kStrip); i < count; i++)
      strip[i] = encode(from[first + i]);
    each_place<Number>(lines, part, kv.dim, token, first, [&](int i, Number* place, int count) {
      std::memcpy(place, strip + i, count * sizeof(Number));
    });
  }
}

template <class Number, class Decode>
void get_as(const KvCache& kv, Line* lines, KvCache::Part part, int token, uint16_t* to,
            Decode decode) {
  for (int first = 0; first < kv.head_dim; first += kStrip) {
    Number strip[kStrip];
    each_place<Number>(lines, part, kv.dim, token, first, [&](int i, Number* place, int count) {
      std::memcpy(strip + i, place, count * sizeof(Number));
    });
    for (int i = 0, count = std::min(kv.head_dim - first, kStrip); i < count; i++)
      to[first + i] = decode(strip[i]);
  }
}

}  // namespace

void KvCache::put(Line* lines, Part part, int token, const uint16_t* from) const {
  if (format == kBf16) return put_as<uint16_t>(*this, lines, part, token, from, std::identity());
  int16_t range = 0;  // compared as integers, among which NaN is the largest
  for (int i = 0; i < head_dim; i++) range = std::max<int16_t>(range, from[i] & 0x7FFF);
  if (from_bf16(range) < 0x1p-100f) {
    range = 0;  // its inverse would overflow
  } else if (format == kShorts && range < kInfinite) {
    range = (range | kMantissa) + 1;
  }
  ranges(lines)[token] = range;
  const float factor = range ? limit() / from_bf16(range) : 0;
  const auto encode = [=, zero = zero(part)](uint16_t bits) {
    return std::bit_cast<uint32_t>(from_bf16(bits) * factor + kRounder) + zero;
  };
  if (format == kShorts) return put_as<int16_t>(*this, lines, part, token, from, encode);
  put_as<int8_t>(*this, lines, part, token, from, encode);
}

// A short has no more significant bits than the bf16 that it came from, so it is exact. A byte is
// rounded by 2^-8 of its value at most, which is under half a unit.
void KvCache::get(Line* lines, Part part, int token, uint16_t* to) const {
  if (format == kBf16) return get_as<uint16_t>(*this, lines, part, token, to, std::identity());
  const float unit = from_bf16(ranges(lines)[token]) / limit();
  const auto decode = [=](int code) { return to_bf16(code * unit); };
  if (format == kShorts) return get_as<int16_t>(*this, lines, part, token, to, decode);
  get_as<uint8_t>(*this, lines, part, token, to,
                  [&](uint8_t code) { return decode(int8_t(code - zero(part))); });
}

}  // namespace stoker

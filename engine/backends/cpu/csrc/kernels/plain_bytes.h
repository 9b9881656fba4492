// The instructions for bytes and fp16, in the compiler's generic form, for sets that have no
// better.
#pragma once

#include "vector.h"

namespace stoker {
namespace {

inline Ints load_bytes(const void* from) {
  return __builtin_convertvector(load<Bytes>(from), Ints);
}
inline Ints load_shorts(const void* from) {
  return __builtin_convertvector(load<Halves>(from), Ints) << 16 >> 16;
}
inline Halves low_halves(Words v) { return __builtin_convertvector(v, Halves); }
inline Bytes low_bytes(Ints v) { return __builtin_convertvector(v, Bytes); }
inline bool any_above(Floats v, float limit) { return any(v > limit); }
inline Floats rough_exp2(Floats x) { return rough_exp2_by_integers(x); }

inline Words look_up(const uint8_t* table, Words bytes) {
#if STOKER_LANES == 4 && defined(__aarch64__)
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(bytes)));
#else
  uint8_t each[sizeof bytes];
  store(each, bytes);
  for (uint8_t& byte : each) byte = table[byte];
  return load<Words>(each);
#endif
}

inline Floats load_halves(const void* from) {
  const Words halves = __builtin_convertvector(load<Halves>(from), Words);
  const Words bits = (halves & 0x8000) << 16 | (halves & 0x7FFF) << 13;
  return Floats(bits | (Words((halves & 0x7C00) == 0x7C00) & 0x7F800000)) * 0x1p112f;
}

// The product of an unsigned byte and a signed one fits in 16 bits.
inline Words add_products(Words sums, Shorts a, Shorts b) {
#if STOKER_LANES == 4 && defined(__SSE2__)
  return sums + Words(_mm_madd_epi16(__m128i(a), __m128i(b)));
#elif STOKER_LANES == 4 && defined(__aarch64__)
  return Words(vpadalq_s16(int32x4_t(sums), int16x8_t(a * b)));
#else
  const Ints products = Ints(a * b);
  return sums + Words((products << 16 >> 16) + (products >> 16));
#endif
}

Words dot_quads(Words sums, Words unsigned_bytes, Words signed_bytes) {
  sums = add_products(sums, Shorts(unsigned_bytes & 0x00FF00FF), Shorts(signed_bytes << 8) >> 8);
  return add_products(sums, Shorts(unsigned_bytes >> 8 & 0x00FF00FF), Shorts(signed_bytes) >> 8);
}

}  // namespace
}  // namespace stoker

// The vector instructions that the AVX-512 and AMX sets share, or stand-ins for them in AVX2.
#pragma once

#define STOKER_LANES 16
#include "../kernels/all.h"
#ifdef STOKER_STAND_IN
#include "../kernels/plain_bytes.h"
#endif

namespace stoker {
namespace {

#ifdef STOKER_STAND_IN
// Calls `half` on the first eight lanes of the operands, and on the last eight.
template <class Half>
[[gnu::always_inline]] inline Floats by_halves(const Floats& a, const Floats& b, const Floats& c,
                                               Half half) {
  const auto part = [](const Floats& v, int i) __attribute__((always_inline)) {
    return reinterpret_cast<const __m256_u*>(&v)[i];
  };
  Floats result;
  reinterpret_cast<__m256_u*>(&result)[0] = half(part(a, 0), part(b, 0), part(c, 0));
  reinterpret_cast<__m256_u*>(&result)[1] = half(part(a, 1), part(b, 1), part(c, 1));
  return result;
}
[[gnu::noinline]] Floats multiply_add(Floats a, Floats b, Floats c) {
  return by_halves(a, b, c, [](__m256 a, __m256 b, __m256 c) { return _mm256_fmadd_ps(a, b, c); });
}
[[gnu::noinline]] Floats maximum(Floats a, Floats b) {
  return by_halves(a, b, b, [](__m256 a, __m256 b, __m256) { return _mm256_max_ps(a, b); });
}
inline bool any(Ints mask) {
  for (int lane = 0; lane < kLanes; lane++)
    if (mask[lane]) return true;
  return false;
}
[[gnu::noinline]] Floats dot_pairs(Floats sum, Words a, Words b) {
  return by_halves(Floats(a), Floats(b), sum, [](__m256 a, __m256 b, __m256 sum) {
    using Eight = uint32_t __attribute__((vector_size(32)));
    sum = _mm256_fmadd_ps(__m256(Eight(a) & 0xFFFF0000), __m256(Eight(b) & 0xFFFF0000), sum);
    return _mm256_fmadd_ps(__m256(Eight(a) << 16), __m256(Eight(b) << 16), sum);
  });
}
using NativeBf16 = Bf16;
[[gnu::noinline]] Words dot_shorts(Words sums, Words a, Words b) {
  return Words(by_halves(Floats(a), Floats(b), Floats(sums), [](__m256 a, __m256 b, __m256 sums) {
    return __m256(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(__m256i(a), __m256i(b))));
  }));
}
#else
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats maximum(Floats a, Floats b) { return _mm512_maskz_max_ps(0xFFFF, a, b); }
inline bool any(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }
inline bool any_above(Floats v, float limit) {
  return _mm512_cmp_ps_mask(v, splat(limit), _CMP_GT_OQ);
}
// These two are in assembly, so that the rest is compiled once, for CPUs without BF16 too.
inline Floats dot_pairs(Floats sum, Words a, Words b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
struct NativeBf16 : Bf16 {
  static void put(Value* out, Floats a, Floats b) {
    asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(a) : "v"(b));
    store(out, a);
  }
};
inline Floats rough_exp2(Floats x) {
  const Floats fraction =
      _mm512_maskz_reduce_ps(0xFFFF, x, _MM_FROUND_TO_NEG_INF);  // 0 for infinity
  Floats power = splat(7.70671e-2f);
  for (float term : {2.276449e-1f, 6.951168e-1f, 1.0f})
    power = multiply_add(power, fraction, splat(term));
  return _mm512_maskz_scalef_ps(0xFFFF, power, x);
}
inline Words dot_shorts(Words sums, Words a, Words b) {
  return Words(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
inline Words dot_quads(Words sums, Words unsigned_bytes, Words signed_bytes) {
  return Words(_mm512_dpbusd_epi32(__m512i(sums), __m512i(unsigned_bytes), __m512i(signed_bytes)));
}
inline Floats load_halves(const void* from) {
  return _mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(from));
}
inline Ints load_shorts(const void* from) {
  return Ints(_mm512_maskz_cvtepi16_epi32(0xFFFF, load<__m256i>(from)));
}
inline Ints load_bytes(const void* from) {
  return Ints(_mm512_maskz_cvtepi8_epi32(0xFFFF, load<__m128i>(from)));
}
inline Words look_up(const uint8_t* table, Words bytes) {
  const __m512i entries = _mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(table));
  return Words(_mm512_shuffle_epi8(entries, __m512i(bytes)));
}
inline Halves low_halves(Words v) { return __builtin_convertvector(v, Halves); }
inline Bytes low_bytes(Ints v) { return Bytes(_mm512_maskz_cvtepi32_epi8(0xFFFF, __m512i(v))); }
#endif

using VnniTiles = ByteTiles<QuadDot<6, dot_quads>>;

}  // namespace
}  // namespace stoker

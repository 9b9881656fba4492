// The vector instructions that the AVX-512 and AMX sets share, or scalar stand-ins for them.
#pragma once

#define STOKER_LANES 16
#include "../kernels/all.h"
#ifdef STOKER_STAND_IN
#include "../kernels/plain_bytes.h"
#endif

namespace stoker {
namespace {

#ifdef STOKER_STAND_IN
[[gnu::noinline]] Floats multiply_add(Floats a, Floats b, Floats c) {
  for (int lane = 0; lane < kLanes; lane++) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
}
[[gnu::noinline]] Floats maximum(Floats a, Floats b) { return a > b ? a : b; }
inline bool any(Ints mask) {
  for (int lane = 0; lane < kLanes; lane++)
    if (mask[lane]) return true;
  return false;
}
[[gnu::noinline]] Floats dot_pairs(Floats sum, Words a, Words b) {
  sum = multiply_add(Floats(a & 0xFFFF0000), Floats(b & 0xFFFF0000), sum);
  return multiply_add(Floats(a << 16), Floats(b << 16), sum);
}
#else
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats maximum(Floats a, Floats b) { return _mm512_maskz_max_ps(0xFFFF, a, b); }
inline bool any(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }
inline Floats dot_pairs(Floats sum, Words a, Words b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
inline Words dot_quads(Words sums, Words unsigned_bytes, Words signed_bytes) {
  return Words(_mm512_dpbusd_epi32(__m512i(sums), __m512i(unsigned_bytes), __m512i(signed_bytes)));
}
inline Floats load_halves(const void* from) { return _mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(from)); }
inline Ints load_shorts(const void* from) { return Ints(_mm512_maskz_cvtepi16_epi32(0xFFFF, load<__m256i>(from))); }
inline Ints load_bytes(const void* from) { return Ints(_mm512_maskz_cvtepi8_epi32(0xFFFF, load<__m128i>(from))); }
inline Bytes low_bytes(Ints v) { return Bytes(_mm512_maskz_cvtepi32_epi8(0xFFFF, __m512i(v))); }
#endif

using VnniTiles = ByteTiles<QuadDot<8, dot_quads>>;

}  // namespace
}  // namespace stoker

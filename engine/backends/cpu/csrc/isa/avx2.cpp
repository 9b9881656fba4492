// AVX2 has no bf16 product. Weights are multiplied as 16-bit integers, which is about 1.45 times as
// fast as float32 on Zen 3; keys and values are widened to float32.
#include <immintrin.h>

#include "../kernels.h"

STOKER_BEGIN_TARGET("avx2,fma")
#define STOKER_LANES 8
#include "../kernels/all.h"

namespace stoker {
namespace {

constexpr int kTileRows = 6;  // 12 of the 16 registers hold sums

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline bool any(Ints mask) { return _mm256_movemask_ps(Floats(mask)); }

struct FixedDot : PairDot {
  using Left = Fixed;
  using Right = Fixed;
  using Sum = Ints;
  static constexpr int kRows = kTileRows;

  // In assembly, because compilers hoist the multiplies and then run out of registers.
  template <int kVectors>
  static void dot(Sum (&sums)[kVectors], Words left, const Words (&right)[kVectors]) {
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; v += 2) {
      Words first, second = left;
      asm("vpmaddwd %4, %3, %2; vpmaddwd %5, %3, %3; vpaddd %2, %0, %0; vpaddd %3, %1, %1"
          : "+x"(sums[v]), "+x"(sums[v + 1]), "=&x"(first), "+x"(second)
          : "x"(right[v]), "x"(right[v + 1]));
    }
  }
  static Floats finish(Sum sum) { return __builtin_convertvector(sum, Floats); }
};

}  // namespace

const Kernels kAvx2 = kKernelsOf<RegisterTiles<FixedDot>, RegisterTiles<FloatDot<kTileRows>>>;

}  // namespace stoker
STOKER_END_TARGET

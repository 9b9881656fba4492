// AVX-512 with vdpbf16ps, which multiplies pairs of bf16 into float32 sums, and VNNI for bytes; and
// AMX, which shares all its other kernels.
#include <immintrin.h>

#include "../kernels.h"

#ifdef STOKER_STAND_IN
STOKER_BEGIN_TARGET("avx2,fma")
#else
STOKER_BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni")
#endif
#include "amx.h"
#include "avx512_vector.h"

namespace stoker {
namespace {

struct Bf16Dot : PairDot {
  using Left = Bf16;
  using Right = Bf16;
  using Sum = Floats;
  static constexpr int kRows = 8;  // 16 sums cover the instruction's latency on both pipes

  template <int kVectors>
  static void dot(Sum (&sums)[kVectors], Words left, const Words (&right)[kVectors]) {
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; v++) sums[v] = dot_pairs(sums[v], left, right[v]);
  }
  static Floats finish(Sum sum) { return sum; }
};

}  // namespace

#ifdef STOKER_STAND_IN
const Kernels kAvx512StandIn = kKernelsOf<VnniTiles, RegisterTiles<Bf16Dot>>;
const Kernels kAmxStandIn = kKernelsOf<ByteMatrixTiles, MatrixTiles>;
#else
const Kernels kAvx512 = kKernelsOf<VnniTiles, RegisterTiles<Bf16Dot>>;
const Kernels kAmx = kKernelsOf<ByteMatrixTiles, MatrixTiles>;
#endif

}  // namespace stoker
STOKER_END_TARGET

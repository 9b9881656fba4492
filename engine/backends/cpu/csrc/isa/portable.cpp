// 128-bit vectors, which every 64-bit CPU has: SSE2 on x86, NEON on Arm.
#include "../kernels.h"

#ifdef __aarch64__
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#define STOKER_LANES 4
#include "../kernels/all.h"
#include "../kernels/plain_bytes.h"

namespace stoker {
namespace {

#ifdef __aarch64__
constexpr int kTileRows = 8;
inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
#else
constexpr int kTileRows = 4;
inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
#endif
inline Floats maximum(Floats a, Floats b) { return a > b ? a : b; }
inline bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

}  // namespace

const Kernels kPortable =
    kKernelsOf<ByteTiles<QuadDot<kTileRows, dot_quads>>, RegisterTiles<FloatDot<kTileRows>>>;

}  // namespace stoker

// Every kernel, for one multiplier each of quantised weights, 16-bit weights, and keys and values.
#pragma once

#include "attention.h"
#include "dense_sums.h"
#include "norm.h"
#include "pack.h"
#include "quantized_sums.h"
#include "sampling.h"

namespace stoker {
namespace {

template <class OfBytes, class OfWeights, class OfKv = OfWeights>
constexpr Kernels kKernelsOf = {
    pack_strip<typename OfWeights::Right>,
    unpack_column<typename OfWeights::Right>,
    linear<DenseSums<OfWeights>>,
    quantized_linear<OfBytes>,
    add_norm,
    Attention<OfKv>::run,
    draw,
    score,
    OfKv::Left::kScaled ? KvPool::kShorts : KvPool::kBf16,
};

}  // namespace
}  // namespace stoker

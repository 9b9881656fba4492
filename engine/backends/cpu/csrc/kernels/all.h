// Every kernel, for one multiplier of weights and one of keys and values.
#pragma once

#include "attention.h"
#include "linear.h"
#include "norm.h"
#include "pack.h"
#include "sampling.h"

namespace stoker {
namespace {

template <class OfWeights, class OfKv = OfWeights>
constexpr Kernels kKernelsOf = {
    pack<typename OfWeights::Right>,
    unpack_column<typename OfWeights::Right>,
    Linear<OfWeights>::run,
    add_norm,
    Attention<OfKv>::run,
    draw,
    score,
};

}  // namespace
}  // namespace stoker

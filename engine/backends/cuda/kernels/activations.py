"""The functions between a model's projections, for use inside kernels."""

import triton
import triton.language as tl

from ....models.common.specs import SWIGLU_LIMIT, SWIGLU_SLOPE

LIMIT, SLOPE = tl.constexpr(SWIGLU_LIMIT), tl.constexpr(SWIGLU_SLOPE)


@triton.jit
def activate(x, FUNCTION: tl.constexpr):
    if FUNCTION == "silu":
        result = x * tl.sigmoid(x)
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        result = x * tl.sigmoid((8 / 3.141592653589793) ** 0.5 * x * (1 + 0.044715 * x * x))
    else:
        tl.static_assert(FUNCTION == "sigmoid")
        result = tl.sigmoid(x)
    return result


@triton.jit
def gated(gate, up, GATE: tl.constexpr):
    if GATE == "clamped_swiglu":  # by comparisons, which leave a NaN as it is
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        result = gate * tl.sigmoid(gate * SLOPE) * (up + 1)
    else:
        result = activate(gate, GATE) * up
    return result

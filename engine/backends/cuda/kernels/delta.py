"""A gated delta net on decodes: a row's whole layer in one launch, which graphs hold.

`DeltaSpec` has the maths, and the layout of a state. A row at position 0 reads none.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ....models.common.specs import DeltaSpec
from .activations import activate
from .launch import early_start, wait_for_inputs

UNIT_EPS = tl.constexpr(1e-6)  # under the root of a query's or key's length
DECODE_COLUMNS = 64  # of a state, that a program holds at once
SMALLEST_TILE = 16  # that `tl.dot` takes


class Delta(NamedTuple):
    """One layer's constants, on the device and in float32."""

    spec: DeltaSpec
    taps: Tensor  # [taps, q | k | v]
    rates: Tensor
    step_bias: Tensor
    gains: Tensor

    @property
    def sizes(self) -> dict[str, Any]:
        """The constants that all the kernels take. KEYS and VALUES are their tiles' widths."""
        spec = self.spec
        return {
            "HEADS": spec.num_key_heads,
            "GROUP": spec.group,
            "KEY_DIM": spec.key_dim,
            "VALUE_DIM": spec.value_dim,
            "TAPS": spec.taps,
            "KEYS": max(triton.next_power_of_2(spec.key_dim), SMALLEST_TILE),
            "VALUES": max(triton.next_power_of_2(spec.value_dim), SMALLEST_TILE),
        }


def advance_decodes(
    x: Tensor, out: Tensor, slots: Tensor, positions: Tensor, states: Tensor, layer: Delta
) -> None:
    """For the first rows of `x`, one for each of `slots`. `states` is [slots, the layer's]."""
    spec = layer.spec
    _advance_decodes[len(slots), spec.num_key_heads](
        x,
        out,
        slots,
        positions,
        states,
        *layer[1:],
        x.stride(0),
        states.stride(0),
        EPS=spec.eps,
        GATE=spec.gate,
        TILED=spec.tiled,
        **layer.sizes,
        COLUMNS=min(DECODE_COLUMNS, layer.sizes["VALUES"]),
        num_warps=8,
        maxnreg=128,  # two programs to an SM: one's loads then overlap the other's sums
        **early_start(x.device),
    )


@triton.jit
def _advance_decodes(
    x,
    out,
    slots,
    positions,
    states,
    taps,
    rates,
    step_bias,
    gains,
    row_stride,
    slot_stride,
    EPS: tl.constexpr,
    GATE: tl.constexpr,
    TILED: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
):
    """One key head with its value heads, so that no other program touches its part of the state."""
    OWN: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM  # channels of its convolution
    Z_WIDTH: tl.constexpr = HEADS * GROUP * VALUE_DIM
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    x += row * row_stride
    goes_on = tl.load(positions + row) > 0
    recent = states + tl.load(slots + row).to(tl.int64) * slot_stride
    recent += head * ((TAPS - 1) * OWN + GROUP * KEY_DIM * VALUE_DIM)
    keys, parts = tl.arange(0, KEYS), tl.arange(0, VALUES // COLUMNS)[:, None]
    is_key = keys < KEY_DIM
    wait_for_inputs(EARLY)

    at = head * KEY_DIM + keys
    q = _convolve(x + at, taps + at, recent + keys, is_key, goes_on, HEADS, OWN, TAPS)
    at += HEADS * KEY_DIM
    k = _convolve(x + at, taps + at, recent + KEY_DIM + keys, is_key, goes_on, HEADS, OWN, TAPS)
    q, k = unit(q, 0) * KEY_DIM**-0.5, unit(k, 0)
    for member in range(GROUP):
        value_head = head * GROUP + member
        b_a = x + HEADS * OWN + Z_WIDTH
        strength, fading = gates(b_a, rates, step_bias, value_head, True, HEADS * GROUP)
        result = tl.zeros((VALUES // COLUMNS, COLUMNS), tl.float32)
        for part in range(VALUES // COLUMNS):
            columns = part * COLUMNS + tl.arange(0, COLUMNS)
            real = columns < VALUE_DIM
            cells = recent + (TAPS - 1) * OWN + member * (KEY_DIM * VALUE_DIM)
            cells += keys[:, None] * VALUE_DIM + columns[None, :]
            inside = is_key[:, None] & real[None, :]
            memory = tl.load(cells, inside & goes_on, 0.0)
            v_at = 2 * HEADS * KEY_DIM + value_head * VALUE_DIM + columns
            own = recent + 2 * KEY_DIM + member * VALUE_DIM + columns
            v = _convolve(x + v_at, taps + v_at, own, real, goes_on, HEADS, OWN, TAPS)

            memory *= tl.exp(fading)
            error = (v - tl.sum(memory * k[:, None], 0)) * strength
            memory += k[:, None] * error[None, :]
            tl.store(cells, memory, inside)
            result = tl.where(parts == part, tl.sum(memory * q[:, None], 0)[None, :], result)

        values = tl.arange(0, VALUES)
        is_value = values < VALUE_DIM
        z = tl.load(x + HEADS * OWN + value_head * VALUE_DIM + values, is_value, 0.0)
        gain = tl.load(gains + values, is_value, 0.0)
        normed = gated_norm(tl.reshape(result, (VALUES,)), z, gain, 0, VALUE_DIM, EPS, GATE)
        target = member * HEADS + head if TILED else value_head
        tl.store(out + row * Z_WIDTH + target * VALUE_DIM + values, normed, is_value)


@triton.jit
def _convolve(
    x, taps, recent, live, goes_on, HEADS: tl.constexpr, OWN: tl.constexpr, TAPS: tl.constexpr
):
    """Of some channels, whose recent inputs move on by one."""
    ages = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]  # the oldest is 0
    earlier = tl.load(
        recent[None, :] + ages * OWN, live[None, :] & (ages < TAPS - 1) & goes_on, 0.0
    )
    inputs = tl.where(ages == TAPS - 1, tl.load(x, live, 0.0).to(tl.float32)[None, :], earlier)
    real = live[None, :] & (ages < TAPS)
    weights = tl.load(taps[None, :] + ages * (HEADS * OWN), real, 0.0)
    tl.debug_barrier()  # a thread overwrites what another reads
    tl.store(recent[None, :] + (ages - 1) * OWN, inputs, real & (ages > 0))
    return activate(tl.sum(inputs * weights, 0), "silu")


@triton.jit
def unit(x, AXIS: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x, AXIS, keep_dims=True) + UNIT_EPS)


@triton.jit
def gates(b_a, rates, step_bias, value_head, live, VALUE_HEADS: tl.constexpr):
    """How strongly tokens write, and the logarithm of what the state keeps at each."""
    b = tl.load(b_a + value_head, live, 0.0).to(tl.float32)
    a = tl.load(b_a + VALUE_HEADS + value_head, live, 0.0).to(tl.float32)
    a += tl.load(step_bias + value_head)
    small = tl.exp(-tl.abs(a))  # 1 + small would lose it, and slow heads live on such steps
    step = tl.maximum(a, 0.0) + tl.where(small < 1e-3, small * (1 - small / 2), tl.log(1 + small))
    return tl.sigmoid(b), -tl.load(rates + value_head) * step


@triton.jit
def gated_norm(
    x, z, gain, AXIS: tl.constexpr, SIZE: tl.constexpr, EPS: tl.constexpr, GATE: tl.constexpr
):
    scale = tl.rsqrt(tl.sum(x * x, AXIS, keep_dims=True) / SIZE + EPS)
    return x * scale * gain * activate(z.to(tl.float32), GATE)

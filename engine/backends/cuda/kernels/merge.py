"""Adds to a row's attention what lies outside FlashInfer's launch: a shared prefix, and sinks."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .launch import early_start, wait_for_inputs

TILE_VALUES = 1024
LOG2_E = tl.constexpr(math.log2(math.e))


class Partial(NamedTuple):
    """Attention to some of the keys."""

    values: Tensor  # [rows, heads, width]
    sums: Tensor  # [rows, heads]: log2 of the softmax's divisor


def merge(own: Partial, prefix: Partial | None, num_grouped: Tensor, sinks: Tensor | None) -> None:
    """Into `own.values`. Only the first `num_grouped` rows have a prefix."""
    rows, heads, width = (prefix if prefix and sinks is None else own).values.shape
    tile = max(TILE_VALUES // width, 1)
    _merge[(triton.cdiv(rows * heads, tile),)](
        *own,
        *prefix or (None, None),
        num_grouped,
        sinks,
        rows * heads,
        NUM_HEADS=heads,
        WIDTH=width,
        TILE=tile,
        **early_start(own.values.device),
    )


@triton.jit(do_not_specialize=["total_heads"])
def _merge(
    values,
    sums,
    prefix_values,
    prefix_sums,
    num_grouped,
    sinks,
    total_heads,
    NUM_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Heads are numbered through all rows."""
    heads = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    cells, live = heads.to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :], heads < total_heads
    wait_for_inputs(EARLY)
    own = tl.load(sums + heads, live, 0.0)
    other = tl.full((TILE, 1), -float("inf"), tl.float32)
    sink = other
    if prefix_sums is not None:
        grouped = heads < tl.load(num_grouped) * NUM_HEADS
        other = tl.load(prefix_sums + heads, grouped, -float("inf"))
    if sinks is not None:
        sink = tl.load(sinks + heads % NUM_HEADS) * LOG2_E
    peak = tl.maximum(tl.maximum(own, other), sink)
    own, other, sink = tl.exp2(own - peak), tl.exp2(other - peak), tl.exp2(sink - peak)
    total = tl.load(values + cells, live, 0.0).to(tl.float32) * own
    if prefix_sums is not None:
        total += tl.load(prefix_values + cells, grouped, 0.0).to(tl.float32) * other
    tl.store(values + cells, total / (own + other + sink), live)

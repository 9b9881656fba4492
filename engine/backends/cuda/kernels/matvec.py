"""A linear layer on one row, which is a matter of reading the weights at the memory's full rate."""

import triton
import triton.language as tl
from torch import Tensor

from ....models.common.specs import Gate
from .activations import gated
from .launch import early_start, wait_for_inputs

TILE_ROWS = 2
TILE_COLUMNS = 2048
WARPS = 4


def matvec(x: Tensor, weight: Tensor, out: Tensor, gate: Gate | None = None) -> Tensor:
    """x @ weight.T into `out`. With a `gate`, the weight is [gate | up]: twice as tall."""
    height, width = out.shape[1], x.shape[1]
    _matvec[(triton.cdiv(height, TILE_ROWS),)](
        x,
        weight,
        out,
        HEIGHT=height,
        WIDTH=width,
        GATE=gate,
        ROWS=TILE_ROWS,
        COLUMNS=min(TILE_COLUMNS, triton.next_power_of_2(width)),
        num_warps=WARPS,
        **early_start(x.device),
    )
    return out


@triton.jit
def _matvec(
    x,
    weight,
    out,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first = weight + tl.minimum(rows, HEIGHT - 1).to(tl.int64)[:, None] * WIDTH
    second = weight + (tl.minimum(rows, HEIGHT - 1) + HEIGHT).to(tl.int64)[:, None] * WIDTH
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    up_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.static_range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inside = columns < WIDTH
        tile = tl.load(first + columns, inside, 0.0, eviction_policy="evict_first")
        if GATE is not None:
            up_tile = tl.load(second + columns, inside, 0.0, eviction_policy="evict_first")
        if start == 0:  # the first weights are already on their way
            wait_for_inputs(EARLY)
        values = tl.load(x + columns, inside, 0.0).to(tl.float32)
        sums += tile.to(tl.float32) * values
        if GATE is not None:
            up_sums += up_tile.to(tl.float32) * values
    result = tl.sum(sums, 1)
    if GATE is not None:
        result = gated(result, tl.sum(up_sums, 1), GATE)
    tl.store(out + rows, result, rows < HEIGHT)

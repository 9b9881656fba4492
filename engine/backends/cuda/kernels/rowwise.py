"""Small operations that would take torch several launches, and a rounding after each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import early_start, wait_for_inputs

TILE_VALUES = 2048


def group_norm(x: Tensor, gains: Tensor, size: int, eps: float) -> Tensor:
    x, padded = x.contiguous(), triton.next_power_of_2(size)
    out, count, tile = torch.empty_like(x), x.numel() // size, max(TILE_VALUES // padded, 1)
    _group_norm[(triton.cdiv(count, tile),)](
        x,
        gains,
        out,
        count,
        EPS=eps,
        SIZE=size,
        PER_ROW=x.shape[1] // size,
        GROUPS=tile,
        COLUMNS=padded,
        **early_start(x.device),
    )
    return out


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """In place, so that logits stay in their buffer."""
    x = x.contiguous()
    _soft_cap[len(x), triton.cdiv(x.shape[1], TILE_VALUES)](
        x, CAP=cap, WIDTH=x.shape[1], COLUMNS=TILE_VALUES, **early_start(x.device)
    )
    return x


@triton.jit(do_not_specialize=["num_groups"])
def _group_norm(
    x,
    gains,
    out,
    num_groups,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    PER_ROW: tl.constexpr,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
):
    groups = (tl.program_id(0) * GROUPS + tl.arange(0, GROUPS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    cells, live = groups.to(tl.int64) * SIZE + columns, (groups < num_groups) & (columns < SIZE)
    gain = tl.load(gains + groups % PER_ROW * SIZE + columns, live, 0.0)
    wait_for_inputs(EARLY)
    values = tl.load(x + cells, live, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + EPS)
    tl.store(out + cells, values * scale * gain, live)


@triton.jit
def _soft_cap(
    x, CAP: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr
):
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    cells = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    wait_for_inputs(EARLY)
    values = tl.load(cells, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(cells, CAP * (2 * tl.sigmoid(values * (2 / CAP)) - 1), columns < WIDTH)

"""Products with a packed matrix, and its decoding."""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....models.common.specs import Gate
from .. import forms
from ..forms import Form
from .activations import gated
from .decoder import DENSE, UNIT, fetch, load_inputs, load_weights, true_columns, unpack
from .launch import early_start, wait_for_inputs

MATVEC_ROWS = 4  # that share the loading of the inputs
WARP_DEPTH = 32 * forms.UNIT
MOST_PADDING = 1.15  # of a row, to whole turns of a program's warps
TOKEN_TILES = 16, 64
TILE_ROWS, TILE_DEPTH = 64, 128
ENOUGH_PROGRAMS = 512  # to keep the memory busy
LEAST_TILES = 4  # in a split of the depth
DECODE_ROWS, DECODE_DEPTH = 4, 1024
COLUMNS = 1024  # that a program of the elementwise kernels takes


class Packed(NamedTuple):
    data: Tensor  # uint8
    form: Form


def matvec(x: Tensor, matrix: Packed, bias: Tensor | None, gate: Gate | None, out: Tensor) -> None:
    """For one row. With a `gate`, the matrix is [gate | up]."""
    width = matrix.form.units * forms.UNIT
    fitting = (n for n in (4, 2) if -width % (n * WARP_DEPTH) <= (MOST_PADDING - 1) * width)
    warps, rows = next(fitting, 1), MATVEC_ROWS // 2 if gate else MATVEC_ROWS
    _packed_matvec[(triton.cdiv(out.shape[1], rows),)](
        x,
        matrix.data,
        bias,
        out,
        FORM=matrix.form,
        GATE=gate,
        ROWS=rows,
        DEPTH=min(warps * WARP_DEPTH, triton.next_power_of_2(width)),
        num_warps=warps,
        **early_start(x.device),
    )


def count_splits(height: int, depth: int) -> int:
    """A few tokens make too few tiles to fill a card, so programs share out the depth too."""
    wanted = triton.cdiv(ENOUGH_PROGRAMS, triton.cdiv(height, TILE_ROWS))
    return int(max(min(wanted, depth // (LEAST_TILES * TILE_DEPTH)), 1))


def multiply(x: Tensor, matrix: Packed, sums: Tensor) -> None:
    """For a few rows. `sums` is float32 [splits, rows of x, rows of the matrix], for `finish`."""
    form, splits = matrix.form, len(sums)
    tokens = next((tile for tile in TOKEN_TILES if len(x) <= tile), TOKEN_TILES[-1])
    _multiply_split[triton.cdiv(len(x), tokens), triton.cdiv(form.rows, TILE_ROWS), splits](
        x,
        matrix.data,
        sums,
        len(x),
        FORM=form,
        STRIDE=sums.stride(1),
        SPAN=triton.cdiv(form.units * forms.UNIT, splits * TILE_DEPTH) * TILE_DEPTH,
        TOKENS=tokens,
        ROWS=TILE_ROWS,
        DEPTH=TILE_DEPTH,
        **early_start(x.device),
    )


def finish(sums: Tensor, bias: Tensor | None, gate: Gate | None, out: Tensor) -> None:
    """Adds up the splits and the bias, and applies the gate."""
    _add_splits[len(out), triton.cdiv(out.shape[1], COLUMNS)](
        sums,
        bias,
        out,
        SPLITS=len(sums),
        HEIGHT=out.shape[1],
        GATE=gate,
        COLUMNS=COLUMNS,
        **early_start(out.device),
    )


def decode(matrix: Packed, first: int, out: Tensor, ids: Tensor | None = None) -> Tensor:
    """The rows from `first` on; or else the rows `ids - first`, with zeros where there is none."""
    width = matrix.form.units * forms.UNIT
    depth = min(DECODE_DEPTH, triton.next_power_of_2(width))
    _decode[triton.cdiv(len(out), DECODE_ROWS), triton.cdiv(width, depth)](
        matrix.data,
        ids,
        out,
        first,
        len(out),
        FORM=matrix.form,
        ROWS=DECODE_ROWS,
        DEPTH=depth,
        **early_start(out.device),
    )
    return out


def in_stored_order(x: Tensor, matrix: Packed) -> tuple[Tensor, Packed]:
    """The same product without an order, so that the inputs are gathered once for all rows."""
    if not matrix.form.order_at:
        return x, matrix
    width = matrix.form.units * forms.UNIT
    out = torch.empty((len(x), width), dtype=x.dtype, device=x.device)
    _reorder[len(x), triton.cdiv(width, COLUMNS)](
        x, matrix.data, out, FORM=matrix.form, COLUMNS=COLUMNS, **early_start(x.device)
    )
    return out, Packed(matrix.data, replace(matrix.form, depth=width, order_at=0))


@triton.jit
def _packed_matvec(
    x,
    data,
    bias,
    out,
    FORM: tl.constexpr,
    GATE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
):
    HEIGHT: tl.constexpr = FORM.rows if GATE is None else FORM.rows // 2
    DTYPE: tl.constexpr = x.dtype.element_ty
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    own = rows if HEIGHT % ROWS == 0 else tl.minimum(rows, HEIGHT - 1)
    # The inputs are loaded in a shape that gives each thread those of its own run of weights.
    RUN: tl.constexpr = 8 if FORM.kind == DENSE else 16 if FORM.low_bits == 8 else UNIT
    RUNS: tl.constexpr = DEPTH // RUN
    columns = tl.arange(0, RUN // 8)[:, None, None] * 8 + tl.arange(0, 8)[None, None, :]
    columns += tl.arange(0, RUNS)[None, :, None] * RUN
    sums, up_sums = tl.zeros((ROWS, RUNS), tl.float32), tl.zeros((ROWS, RUNS), tl.float32)
    for start in tl.range(0, FORM.units * UNIT, DEPTH, num_stages=1):
        tile = fetch(data, FORM, own, start, DEPTH, DTYPE)
        if GATE is not None:
            up_tile = fetch(data, FORM, own + HEIGHT, start, DEPTH, DTYPE)
        wait_for_inputs(EARLY)  # the first weights are already on their way
        values = load_inputs(x, True, data, FORM, start + columns).to(tl.float32)
        values = values.permute(1, 0, 2).reshape(1, RUNS, RUN)
        sums += tl.sum(unpack(tile, FORM).reshape(ROWS, RUNS, RUN) * values, 2)
        if GATE is not None:
            up_sums += tl.sum(unpack(up_tile, FORM).reshape(ROWS, RUNS, RUN) * values, 2)
    result = tl.sum(sums, 1)
    if bias is not None:
        result += tl.load(bias + own).to(tl.float32)
    if GATE is not None:
        result = gated(result, tl.sum(up_sums, 1), GATE)
    tl.store(out + rows, result, rows < HEIGHT)


@triton.jit(do_not_specialize=["num_tokens"])
def _multiply_split(
    x,
    data,
    out,
    num_tokens,
    FORM: tl.constexpr,
    STRIDE: tl.constexpr,
    SPAN: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
):
    DTYPE: tl.constexpr = x.dtype.element_ty
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    rows, split = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(2)
    own, live = tl.minimum(rows, FORM.rows - 1), tokens < num_tokens
    x += tokens[:, None] * FORM.depth
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    wait_for_inputs(EARLY)
    for step in range(0, SPAN, DEPTH):
        start = split * SPAN + step
        tile = load_weights(data, FORM, own, start, DEPTH, DTYPE).to(DTYPE)
        values = load_inputs(x, live[:, None], data, FORM, start + tl.arange(0, DEPTH)[None, :])
        sums = tl.dot(tile, values.T, sums)
    cells = (split * num_tokens + tokens)[None, :] * STRIDE + rows[:, None]
    tl.store(out + cells, sums, live[None, :] & (rows < FORM.rows)[:, None])


@triton.jit
def _add_splits(
    sums,
    bias,
    out,
    SPLITS: tl.constexpr,
    HEIGHT: tl.constexpr,
    GATE: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
):
    STRIDE: tl.constexpr = HEIGHT if GATE is None else 2 * HEIGHT
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < HEIGHT
    result, up = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    wait_for_inputs(EARLY)
    for split in tl.static_range(SPLITS):
        cells = sums + (split * tl.num_programs(0) + token) * STRIDE + columns
        result += tl.load(cells, inside, 0.0).to(tl.float32)
        if GATE is not None:
            up += tl.load(cells + HEIGHT, inside, 0.0).to(tl.float32)
    if bias is not None:
        result += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    if GATE is not None:
        result = gated(result, up, GATE)
    tl.store(out + token * HEIGHT + columns, result, inside)


@triton.jit(do_not_specialize=["first", "count"])
def _decode(
    data,
    ids,
    out,
    first,
    count,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
):
    places, start = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * DEPTH
    wait_for_inputs(EARLY)
    rows = first + places if ids is None else tl.load(ids + places, places < count, 0) - first
    own = tl.minimum(tl.maximum(rows, 0), FORM.rows - 1)
    tile = load_weights(data, FORM, own, start, DEPTH, out.dtype.element_ty)
    if ids is not None:
        tile = tl.where((rows == own)[:, None], tile, 0.0)
    columns, exist = true_columns(data, FORM, start + tl.arange(0, DEPTH)[None, :])
    cells = places.to(tl.int64)[:, None] * FORM.depth + columns
    tl.store(out + cells, tile, (places < count)[:, None] & exist)


@triton.jit
def _reorder(x, data, out, FORM: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    wait_for_inputs(EARLY)
    values = load_inputs(x + token * FORM.depth, True, data, FORM, columns)
    tl.store(out + token * (FORM.units * UNIT) + columns, values, columns < FORM.units * UNIT)

"""The indexer of sparse attention, which lists the groups of tokens that each row sees.

`IndexerSpec` has the maths. The launches depend on the number of rows alone, so graphs hold them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....models.common.specs import IndexerSpec
from ..sizes import MOST_INDEX_SCORES
from .contexts import Contexts, locate
from .rotary import Rotary, rotate_and_store

SCORE_GROUPS, CHOICE_GROUPS = 64, 2048  # that a program takes at once
SCORE_PROGRAMS = 1024  # in a launch, about: few rows each divide their groups among many
SMALLEST_TILE = 16  # that `tl.dot` takes


class Indexer(NamedTuple):
    """One layer's constants, on the device."""

    spec: IndexerSpec
    rotary: Rotary  # which stores nothing


def choose_groups(
    qk: Tensor, places: Tensor, contexts: Contexts, cache: Tensor, indexer: Indexer
) -> Tensor:
    """Stores the rows' keys. Gives [rows, top_k + 1]: whole groups, and then the one after them."""
    spec, rotary, rows = indexer.spec, indexer.rotary, len(qk)
    assert rotary.qk_norm is not None
    q, k = qk.tensor_split([spec.num_heads * spec.head_dim], dim=1)
    q = rotate_and_store(q, contexts.positions, places, cache, rotary)
    keys, values, strides = cache[0], cache[1], (cache.stride(1), cache.stride(3))
    sizes = {"DIM": spec.head_dim, "WIDTH": q.shape[2], "GROUP": spec.group}
    _store_own_keys[(rows,)](k, k.stride(0), *contexts[:3], keys, values, *strides, **sizes)
    _store_group_keys[(rows,)](
        *contexts[:3],
        keys,
        values,
        *strides,
        rotary.frequencies,
        rotary.qk_norm[1],
        EPS=rotary.eps,
        GAIN=rotary.gain,
        PAIRS=len(rotary.frequencies),
        MEMBERS=triton.next_power_of_2(spec.group),
        **sizes,
    )

    most_groups = triton.cdiv(contexts.longest, spec.group * SCORE_GROUPS) * SCORE_GROUPS
    at_once = max(MOST_INDEX_SCORES // most_groups // 4, 1) * 4  # which keeps pointers aligned
    scores = q.new_empty((min(rows, at_once), most_groups), dtype=torch.float32)
    chosen = q.new_empty((rows, triton.cdiv(spec.top_k + 1, 4) * 4), dtype=torch.int32)
    for start in range(0, rows, at_once):
        part = slice(start, start + at_once)
        positions, count = contexts.positions[part], len(q[part])
        programs = min(triton.cdiv(SCORE_PROGRAMS, count), most_groups // SCORE_GROUPS)
        _score_groups[count, programs](
            q[part],
            positions,
            contexts.first_pages[part],
            contexts.pages,
            keys,
            *strides,
            scores,
            most_groups,
            NUM_HEADS=spec.num_heads,
            TOP_K=spec.top_k,
            HEADS=max(triton.next_power_of_2(spec.num_heads), SMALLEST_TILE),
            GROUPS=SCORE_GROUPS,
            **sizes,
        )
        _choose_groups[(count,)](
            scores,
            positions,
            chosen[part],
            most_groups,
            chosen.stride(0),
            GROUP=spec.group,
            TOP_K=spec.top_k,
            GROUPS=CHOICE_GROUPS,
            num_warps=8,
        )
    return chosen[:, : spec.top_k + 1]


@triton.jit
def _store_own_keys(
    k,
    row_stride,
    positions,
    first_pages,
    pages,
    keys,
    values,
    page_stride,
    token_stride,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
):
    row, channels = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    position, real = tl.load(positions + row), channels < DIM
    own = pages + tl.load(first_pages + row)
    cells = locate(own, position, True, page_stride, token_stride) + channels
    tl.store(values + cells, tl.load(k + row * row_stride + channels, real), real)
    tl.store(keys + cells, tl.zeros((WIDTH,), tl.float32), real & ((position + 1) % GROUP != 0))


@triton.jit
def _store_group_keys(
    positions,
    first_pages,
    pages,
    keys,
    values,
    page_stride,
    token_stride,
    frequencies,
    gains,
    EPS: tl.constexpr,
    GAIN: tl.constexpr,
    PAIRS: tl.constexpr,
    MEMBERS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
):
    """A launch of its own, since other rows of the step may have stored the group's members."""
    position = tl.load(positions + tl.program_id(0))
    if (position + 1) % GROUP == 0:
        table = pages + tl.load(first_pages + tl.program_id(0))
        first, members = position + 1 - GROUP, tl.arange(0, MEMBERS)[:, None]
        channels = tl.arange(0, WIDTH)
        real, turns = channels < DIM, channels < 2 * PAIRS
        partners = tl.where(channels < PAIRS, channels + PAIRS, channels - PAIRS)
        cells = values + locate(table, first + members, members < GROUP, page_stride, token_stride)
        x = tl.load(cells + channels[None, :], (members < GROUP) & real[None, :], 0.0)
        y = tl.load(cells + partners[None, :], (members < GROUP) & turns[None, :], 0.0)
        x, y = tl.sum(x.to(tl.float32), 0) / GROUP, tl.sum(y.to(tl.float32), 0) / GROUP
        scale = tl.rsqrt(tl.sum(x * x) / DIM + EPS)
        x *= scale * tl.load(gains + channels, real, 0.0)
        y *= scale * tl.load(gains + partners, turns, 0.0)
        speeds = tl.load(frequencies + tl.minimum(channels, partners), turns, 0.0)
        angles = first.to(tl.float32) * speeds
        turned = (x * tl.cos(angles) + tl.where(channels < PAIRS, -y, y) * tl.sin(angles)) * GAIN
        last = locate(table, position, True, page_stride, token_stride)
        tl.store(keys + last + channels, tl.where(turns, turned, x), real)


@triton.jit
def _score_groups(
    queries,
    positions,
    first_pages,
    pages,
    keys,
    page_stride,
    token_stride,
    scores,
    most_groups,
    NUM_HEADS: tl.constexpr,
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    whole, table = (tl.load(positions + row) + 1) // GROUP, pages + tl.load(first_pages + row)
    if whole > TOP_K:
        heads, channels = tl.arange(0, HEADS)[:, None], tl.arange(0, WIDTH)[None, :]
        q = tl.load(queries + (row * NUM_HEADS + heads) * WIDTH + channels, heads < NUM_HEADS, 0.0)
        for start in range(tl.program_id(1) * GROUPS, whole, tl.num_programs(1) * GROUPS):
            groups = start + tl.arange(0, GROUPS)
            live = groups < whole
            cells = locate(table, groups * GROUP + (GROUP - 1), live, page_stride, token_stride)
            k = tl.load(keys + cells[:, None] + channels, live[:, None] & (channels < DIM), 0.0)
            products = tl.dot(q, tl.trans(k))
            total = tl.sum(tl.where(products > 0, products, 0.0), 0)  # never NaN, or below +0
            tl.store(scores + row * most_groups + groups, total, live)


@triton.jit
def _choose_groups(
    scores,
    positions,
    chosen,
    most_groups,
    row_stride,
    GROUP: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """Scores are ordered as their bits are. It finds the least that is chosen, a byte a pass."""
    row, steps = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)
    whole = (tl.load(positions + row) + 1) // GROUP
    scores, chosen = scores + row * most_groups, chosen + row * row_stride
    if whole > TOP_K:
        bins = tl.arange(0, 256)
        least, wanted = 0, TOP_K  # the bytes that are known, and how many with them are chosen
        for byte in range(4):
            shift, counts = 24 - 8 * byte, tl.zeros((256,), tl.int32)
            for start in range(0, whole, GROUPS):
                leading = _bits(scores, start + steps, whole) >> shift
                counts += tl.histogram(leading & 255, 256, (leading >> 8) == least)
            is_above = tl.sum(counts) - tl.cumsum(counts) + counts < wanted
            least = least * 256 + tl.max(tl.where(is_above, 0, bins))
            wanted -= tl.sum(tl.where(is_above, counts, 0))
        listed = 0
        for start in range(0, whole, GROUPS):
            bits = _bits(scores, start + steps, whole)
            ties = (bits == least).to(tl.int32)
            takes = ((bits > least) | ((bits == least) & (tl.cumsum(ties) <= wanted))).to(tl.int32)
            tl.store(chosen + listed + tl.cumsum(takes) - 1, start + steps, takes > 0)
            listed, wanted = listed + tl.sum(takes), wanted - tl.sum(ties)
        tl.store(chosen + TOP_K, whole)
    else:
        for start in range(0, whole + 1, GROUPS):
            tl.store(chosen + start + steps, start + steps, start + steps <= whole)


@triton.jit
def _bits(scores, groups, whole):
    """Negative beyond the last group."""
    return tl.load(scores + groups, groups < whole, -1.0).to(tl.int32, bitcast=True)

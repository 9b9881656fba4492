"""Attention to the groups of tokens that an indexer has chosen for each row.

Rows share no keys, so a program takes one row's query heads of one KV head. With few rows it
takes only a part of their keys, and a second launch joins the parts.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .contexts import Contexts, locate

FEW_ROWS, PARTS = 64, 8
TILE_VALUES = 8192  # of keys, and as many of values
SMALLEST_TILE = 16  # that `tl.dot` takes


def attend_to_groups(
    q: Tensor, cache: Tensor, contexts: Contexts, chosen: Tensor, group: int
) -> Tensor:
    """`q` and the result are [rows, heads, width], and scores are scaled by width ** -0.5."""
    (rows, heads, width), kv_heads = q.shape, cache.shape[2]
    out, parts = torch.empty_like(q), PARTS if rows <= FEW_ROWS else 1
    values, sums = out, None
    if parts > 1:
        values = q.new_empty((rows, heads, parts, width), dtype=torch.float32)
        sums = values.new_empty(rows, heads, parts)
    _attend_to_groups[rows, kv_heads, parts](
        q,
        *contexts[:3],
        chosen,
        cache[0],
        cache[1],
        values,
        sums,
        chosen.stride(0),
        *cache.stride()[1:4],
        SCALE=math.log2(math.e) * width**-0.5,
        TOP_K=chosen.shape[1] - 1,
        GROUP=group,
        PER_KV_HEAD=heads // kv_heads,
        DIM=cache.shape[4],
        WIDTH=width,
        HEADS=max(triton.next_power_of_2(heads // kv_heads), SMALLEST_TILE),
        KEYS=min(TILE_VALUES // width, 64),
        num_stages=2,
    )
    if sums is not None:
        _join_parts[(rows * heads,)](values, sums, out, PARTS=parts, WIDTH=width)
    return out


@triton.jit
def _attend_to_groups(
    queries,
    positions,
    first_pages,
    pages,
    chosen,
    keys,
    values,
    out,
    sums,
    chosen_stride,
    page_stride,
    head_stride,
    token_stride,
    SCALE: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUP: tl.constexpr,
    PER_KV_HEAD: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
):
    row, kv_head, part = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    length, table = tl.load(positions + row) + 1, pages + tl.load(first_pages + row)
    count = tl.minimum(length // GROUP, TOP_K) * GROUP + length % GROUP
    members, channels = tl.arange(0, HEADS)[:, None], tl.arange(0, WIDTH)[None, :]
    heads, real = (
        (row * tl.num_programs(1) + kv_head) * PER_KV_HEAD + members,
        members < PER_KV_HEAD,
    )
    q = tl.load(queries + heads * WIDTH + channels, real, 0.0)

    # The softmax so far: the greatest score, and the weights and weighted values relative to it.
    peak = tl.full((HEADS, 1), -float("inf"), tl.float32)
    weight, total = tl.zeros((HEADS, 1), tl.float32), tl.zeros((HEADS, WIDTH), tl.float32)
    for start in range(part * KEYS, count, tl.num_programs(2) * KEYS):
        steps = start + tl.arange(0, KEYS)
        live = steps < count
        groups = tl.load(chosen + row * chosen_stride + steps // GROUP, live, 0)
        tokens = locate(table, groups * GROUP + steps % GROUP, live, page_stride, token_stride)
        cells = tokens[:, None] + kv_head * head_stride + channels
        inside = live[:, None] & (channels < DIM)
        k, v = tl.load(keys + cells, inside, 0.0), tl.load(values + cells, inside, 0.0)
        scores = tl.where(live[None, :], tl.dot(q, tl.trans(k)) * SCALE, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        shares, fading = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
        weight = weight * fading + tl.sum(shares, 1, keep_dims=True)
        total, peak = tl.dot(shares.to(v.dtype), v, total * fading), new_peak

    entries = heads * tl.num_programs(2) + part
    tl.store(out + entries * WIDTH + channels, total / tl.where(weight == 0, 1.0, weight), real)
    if sums is not None:  # -inf for a part without keys
        tl.store(sums + entries, peak + tl.log2(weight), real)


@triton.jit
def _join_parts(values, sums, out, PARTS: tl.constexpr, WIDTH: tl.constexpr):
    head, channels = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    entries = head * PARTS + tl.arange(0, PARTS)
    own = tl.load(sums + entries)
    shares = tl.exp2(own - tl.max(own))
    parts = tl.load(values + entries[:, None] * WIDTH + channels[None, :])
    tl.store(out + head * WIDTH + channels, tl.sum(parts * shares[:, None], 0) / tl.sum(shares))

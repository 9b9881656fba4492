"""All that lies between the QKV projection and attention, in one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention.heads import FP8
from .launch import early_start, wait_for_inputs

MANY_ROWS = 512  # from here on there are programs enough, and each takes several rows
LARGEST_FP8 = tl.constexpr(torch.finfo(FP8).max)
SMALLEST_FP8 = tl.constexpr(torch.finfo(FP8).smallest_normal)


class Rotary(NamedTuple):
    """One layer's constants, on the device."""

    frequencies: Tensor  # float32 [head_dim / 2]
    qk_norm: tuple[Tensor, Tensor] | None
    eps: float
    q_scale: float


def rotate_and_store(
    qkv: Tensor, positions: Tensor, places: Tensor, cache: Tensor, rotary: Rotary
) -> None:
    """Norm, rotate and scale q in place; norm and rotate k; write k and v to their `places`.

    `cache` is one layer's [keys or values, pages, kv_heads, page_size, head_dim], and a place is
    page * page_size + offset.
    """
    kv_heads, page_size, dim = cache.shape[2:]
    rows, group = len(qkv), qkv.shape[1] // (kv_heads * dim) - 2
    tile_rows = rows_per_program(rows)
    q_norm, k_norm = rotary.qk_norm or (None, None)
    if cache.dtype == FP8:
        cache = cache.view(torch.uint8)
    _rotate_and_store[triton.cdiv(rows, tile_rows), kv_heads](
        qkv,
        positions,
        places,
        cache[0],
        cache[1],
        rotary.frequencies,
        q_norm,
        k_norm,
        rows,
        EPS=rotary.eps,
        Q_SCALE=rotary.q_scale,
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=dim,
        PAGE_SIZE=page_size,
        ROWS=tile_rows,
        HEADS=triton.next_power_of_2(group),
        num_warps=min(tile_rows, 4),
        **early_start(qkv.device),
    )


def rows_per_program(rows: int) -> int:
    return 8 if rows >= MANY_ROWS else 1


@triton.jit(do_not_specialize=["num_rows"])
def _rotate_and_store(
    qkv,
    positions,
    places,
    keys,
    values,
    frequencies,
    q_norm,
    k_norm,
    num_rows,
    EPS: tl.constexpr,
    Q_SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    EARLY: tl.constexpr,
):
    """One KV head with its query heads. Tiles are [rows, heads, half a head]."""
    HALF: tl.constexpr = DIM // 2
    kv_head = tl.program_id(1)
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None, None]
    heads = tl.arange(0, HEADS)[None, :, None]
    channels = tl.arange(0, HALF)[None, None, :]
    live = rows < num_rows
    q_live = live & (heads < GROUP)

    angles = tl.load(positions + rows, live, 0).to(tl.float32) * tl.load(frequencies + channels)
    cos, sin = tl.cos(angles), tl.sin(angles)
    place = tl.load(places + rows, live, 0).to(tl.int64)
    cell = ((place // PAGE_SIZE * KV_HEADS + kv_head) * PAGE_SIZE + place % PAGE_SIZE) * DIM
    wait_for_inputs(EARLY)

    row = qkv + rows.to(tl.int64) * ((GROUP + 2) * KV_HEADS * DIM) + channels
    q = row + (kv_head * GROUP + heads) * DIM
    k = row + (KV_HEADS * GROUP + kv_head) * DIM
    v = k + KV_HEADS * DIM
    q_a, q_b = tl.load(q, q_live, 0.0), tl.load(q + HALF, q_live, 0.0)
    k_a, k_b = tl.load(k, live, 0.0), tl.load(k + HALF, live, 0.0)
    v_a, v_b = tl.load(v, live, 0.0), tl.load(v + HALF, live, 0.0)
    q_a, q_b = _rotate(q_a, q_b, cos, sin, q_norm, channels, HALF, EPS)
    k_a, k_b = _rotate(k_a, k_b, cos, sin, k_norm, channels, HALF, EPS)
    tl.store(q, q_a * Q_SCALE, q_live)
    tl.store(q + HALF, q_b * Q_SCALE, q_live)
    _store(keys + cell + channels, k_a, live)
    _store(keys + cell + channels + HALF, k_b, live)
    _store(values + cell + channels, v_a, live)
    _store(values + cell + channels + HALF, v_b, live)


@triton.jit
def _store(cells, x, live):
    """Bytes are fp8. They are rounded by hand, since Triton converts only on Ada and later."""
    if cells.dtype.element_ty == tl.uint8:
        size = tl.minimum(tl.abs(x.to(tl.float32)), LARGEST_FP8)
        # Adding 2 ** 20 times its leading bit leaves a float32 with fp8's three bits after that.
        leading = (size.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        large = tl.maximum(leading, SMALLEST_FP8) * 2.0**20
        # Scaled so, a float16 has the fp8's exponent, and its mantissa with 7 zeros more.
        bits = ((size + large - large) * 2.0**-8).to(tl.float16).to(tl.int16, bitcast=True)
        tl.store(cells, (bits >> 7) | tl.where(x.to(tl.float32) < 0, 128, 0), live)
    else:
        tl.store(cells, x, live)


@triton.jit
def _rotate(a, b, cos, sin, norm, channels, HALF: tl.constexpr, EPS: tl.constexpr):
    a, b = a.to(tl.float32), b.to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 2, keep_dims=True) / (2 * HALF) + EPS)
        a *= scale * tl.load(norm + channels).to(tl.float32)
        b *= scale * tl.load(norm + channels + HALF).to(tl.float32)
    return a * cos - b * sin, b * cos + a * sin

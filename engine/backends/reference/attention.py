"""Attention in blocks, so that its memory does not grow with the context."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...loading.formats.matrix import Weight
from ...loading.layers import AttentionShard
from ..common.batch import Batch

QUERY_BLOCK = 256
MOST_KEYS = 8192  # in a block
MOST_SCORES = 2**19  # of one head in a block


def attention_layer(
    spec: AttentionShard, copy: Callable[[Weight], Tensor]
) -> Callable[[Tensor, Batch, list[Tensor], Tensor], Tensor]:
    """`Layers.attention`, also given the batch, each sequence's places and the layer's cache."""
    eps, scale, dim, window = spec.eps, spec.scale, spec.cache.head_dim, spec.cache.window
    heads = [spec.num_heads, spec.cache.num_kv_heads, spec.cache.num_kv_heads]
    frequencies = copy(spec.frequencies)
    norms = spec.qk_norm and [copy(weight) for weight in spec.qk_norm]

    def attend(qkv: Tensor, batch: Batch, places: list[Tensor], cache: Tensor) -> Tensor:
        q, k, v = qkv.unflatten(1, (-1, dim)).split(heads, dim=1)  # [tokens, heads, head_dim]
        if norms:
            q, k = rms_norm(q, norms[0], eps), rms_norm(k, norms[1], eps)
        angles = torch.as_tensor(batch.positions, device=qkv.device)[:, None, None] * frequencies
        q, k, counts = rotate(q, angles), rotate(k, angles), batch.counts.tolist()
        new = torch.cat([p[-n:] for p, n in zip(places, counts, strict=True)])
        cache[0, new], cache[1, new] = k.to(cache.dtype), v.to(cache.dtype)
        sequences = zip(q.split(counts), places, strict=True)
        outputs = [causal_attention(q, cache, p, scale, window) for q, p in sequences]
        return torch.cat(outputs).flatten(1)

    return attend


def causal_attention(
    q: Tensor, cache: Tensor, places: Tensor, scale: float, window: int | None
) -> Tensor:
    """One sequence's attention. Its queries, [rows, heads, head_dim], stand at the end of its keys.

    `cache` is [keys or values, places, kv_heads, head_dim], and `places` lists the sequence's.
    """
    starts = range(len(places) - len(q), len(places), QUERY_BLOCK)
    blocks = zip(q.split(QUERY_BLOCK), starts, strict=True)
    outputs = [_attend(rows.float() * scale, at, cache, places, window) for rows, at in blocks]
    return torch.cat(outputs).to(q.dtype)


def _attend(q: Tensor, start: int, cache: Tensor, places: Tensor, window: int | None) -> Tensor:
    end, lowest = start + len(q), torch.finfo(q.dtype).min
    window = window or end
    step = min(MOST_SCORES // len(q), MOST_KEYS)
    own = torch.arange(start, end, device=q.device)[:, None]
    q = q.unflatten(1, (cache.shape[2], -1)).permute(1, 2, 0, 3)  # [kv_heads, group, rows, dim]
    # The softmax so far: the greatest score, and the weights and weighted values relative to it.
    peak = torch.full_like(q[..., :1], lowest)
    weight, total = torch.zeros_like(peak), torch.zeros_like(q)
    for first in range(max(start - window + 1, 0), end, step):
        last = min(first + step, end)
        k, v = cache[:, places[first:last]].float()
        distance = own - torch.arange(first, last, device=q.device)
        scores = torch.einsum("hgrd,khd->hgrk", q, k)
        scores.masked_fill_((distance < 0) | (distance >= window), lowest)
        new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
        shares, fading = scores.sub_(new_peak).exp_(), (peak - new_peak).exp()
        weight = weight * fading + shares.sum(-1, keepdim=True)
        total = total * fading + torch.einsum("hgrk,khd->hgrd", shares, v)
        peak = new_peak
    return (total / weight).permute(2, 0, 1, 3).flatten(1, 2)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    a, b = x.float().chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)

"""Attention in blocks, so that its memory does not grow with the context."""

import torch
from torch import Tensor

QUERY_BLOCK = 256
MOST_KEYS = 8192  # in a block
MOST_SCORES = 2**19  # of one head in a block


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

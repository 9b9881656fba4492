"""The indexer of sparse attention, which chooses the groups of tokens that a query sees."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...loading.formats.matrix import Weight
from ...loading.layers import IndexerShard
from ..common.batch import Batch
from .attention import MOST_SCORES, Visibility, rms_norm, rotate


def indexer_layer(
    shard: IndexerShard, copy: Callable[[Weight], Tensor]
) -> Callable[[Tensor, Batch, list[Tensor], Tensor], list[Visibility]]:
    """Takes [q | k], the batch, each sequence's places and the indexer's cache, which it fills."""
    spec, frequencies = shard.spec, copy(shard.frequencies)
    q_gains, k_gains = map(copy, shard.qk_norm)

    def prepared(x: Tensor, gains: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None, None] * frequencies
        return rotate(rms_norm(x, gains, spec.norm.eps), angles, shard.rotary_gain)

    def store(k: Tensor, places: Tensor, cache: Tensor) -> Tensor:
        """Returns the keys of all whole groups, [groups, head_dim]."""
        start = len(places) - len(k)
        cache[0, places[start:]], cache[1, places[start:]] = 0, k.to(cache.dtype)
        groups = places[: len(places) // spec.group * spec.group].view(-1, spec.group)
        first = start // spec.group
        means = cache[1, groups[first:]].float().mean(1)
        positions = torch.arange(first, len(groups), device=k.device) * spec.group
        cache[0, groups[first:, -1]] = prepared(means, k_gains, positions).to(cache.dtype)
        return cache[0, groups[:, -1], 0].float()

    def choose(q: Tensor, own: Tensor, keys: Tensor) -> Tensor:
        """Whether the queries at the positions `own` see each whole group, and the one after."""
        groups = torch.arange(len(keys) + 1, device=q.device)
        whole = (own[:, None] + 1) // spec.group
        scores = torch.einsum("rhd,gd->rhg", q.float(), keys).relu_().sum(1)
        scores.masked_fill_(groups[:-1] >= whole, -1)
        best = scores.sort(descending=True, stable=True).indices[:, : spec.top_k]
        return (groups == whole).scatter_(1, best, True)

    def visible(q: Tensor, keys: Tensor, end: int, first: int, last: int) -> Tensor:
        own = torch.arange(first, last, device=q.device)
        rows, step = q[first - end + len(q) :][: len(own)], MOST_SCORES // (len(keys) + 1) + 1
        blocks = zip(rows.split(step), own.split(step), strict=True)
        chosen = torch.cat([choose(*block, keys) for block in blocks])
        return chosen.repeat_interleave(spec.group, dim=1)

    def index(qk: Tensor, batch: Batch, places: list[Tensor], cache: Tensor) -> list[Visibility]:
        q, k = qk.unflatten(1, (-1, spec.head_dim)).tensor_split([spec.num_heads], dim=1)
        q = prepared(q, q_gains, torch.as_tensor(batch.positions, device=qk.device))
        counts = batch.counts.tolist()
        sequences = zip(q.split(counts), k.split(counts), places, strict=True)
        return [partial(visible, q, store(k, p, cache), len(p)) for q, k, p in sequences]

    return index

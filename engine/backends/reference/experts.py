"""A mixture of experts, whose weights lie on the device or come through the cache."""

from collections.abc import Callable
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from ....ipc.memory import ExpertCounts
from ...loading.formats.matrix import Matrix, Weight
from ...loading.layers import ExpertsShard
from ...models.common.builder import Mix
from ..common.expert_lru import ExpertLru, count_fetches
from ..common.host_experts import HostBank, HostExperts
from ..common.staging import aligned
from .mlp import gated, route

Weights = list[Tensor]  # one expert's gate, up and down
Fetcher = Callable[[list[int]], list[Weights]]  # of the experts with these numbers, rising


class ExpertCache(HostExperts):
    counts: ExpertCounts

    def reserve(self, cache_size: int) -> None:
        super().reserve(cache_size)
        self._lru, self.counts = ExpertLru(cache_size), ExpertCounts()

    def keep(self, shard: ExpertsShard, own: Callable[[Matrix], Tensor]) -> Fetcher:
        """Moves a layer's experts to the host."""
        stacks = shard.gates, shard.ups, shard.downs
        firsts = [own(stack[0]) for stack in stacks]
        shapes, dtype = [each.shape for each in firsts], firsts[0].dtype
        span = aligned(firsts[0].nbytes)  # all three are equally large
        bank = self.add_bank(shard.spec.count, len(stacks) * span)

        def matrices(row: Tensor) -> Weights:
            parts = zip(row.split(span), shapes, strict=False)
            return [part.view(dtype)[: prod(shape)].view(shape) for part, shape in parts]

        for row, *stored in zip(bank.rows, *stacks, strict=True):
            for matrix, source in zip(matrices(row), stored, strict=True):
                matrix.copy_(own(source))
        return lambda wanted: [matrices(row) for row in self._fetch(bank, wanted)]

    def _fetch(self, bank: HostBank, wanted: list[int]) -> list[Tensor]:
        fetches, width = self._lru.locate(bank.first, wanted, self.admits), bank.rows.shape[1]
        rows = [self.places[fetch.place, :width] for fetch in fetches]
        for row, fetch, expert in zip(rows, fetches, wanted, strict=True):
            if fetch.is_missing:
                row.copy_(bank.rows[expert], non_blocking=True)
        self.counts += count_fetches(fetches, self.admits, width)
        return rows


def experts_layer(
    shard: ExpertsShard,
    cache: ExpertCache,
    own: Callable[[Matrix], Tensor],
    exact: Callable[[Weight], Tensor],
) -> Mix[Tensor]:
    spec, fetch = shard.spec, cache.keep(shard, own) if shard.on_host else _resident(shard, own)
    biases = [None if each is None else own(each) for each in shard.biases or [None] * 3]
    choice_bias, scales = (None if each is None else exact(each) for each in shard.steering)

    def mix(x: Tensor, logits: Tensor) -> Tensor:
        shares, chosen = route(logits, spec, choice_bias, scales)
        total, wanted = torch.zeros_like(x, dtype=torch.float32), chosen.unique().tolist()
        for expert, (gate, up, down) in zip(wanted, fetch(wanted), strict=True):
            rows, choice = torch.where(chosen == expert)
            gate_bias, up_bias, down_bias = (None if b is None else b[expert] for b in biases)
            gates = functional.linear(x[rows], gate, gate_bias)
            hidden = gated(gates, functional.linear(x[rows], up, up_bias), spec.gate)
            total[rows] += functional.linear(hidden, down, down_bias) * shares[rows, choice, None]
        return total.to(x.dtype)

    return mix


def _resident(shard: ExpertsShard, own: Callable[[Matrix], Tensor]) -> Fetcher:
    stacks = zip(shard.gates, shard.ups, shard.downs, strict=True)
    experts = [[own(matrix) for matrix in each] for each in stacks]
    return lambda wanted: [experts[n] for n in wanted]

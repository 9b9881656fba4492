"""Converts between the KV and state that plans carry, which have every head, and a rank's own."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...cache.spec import STATE_BYTES
from ...loading.shard import Shard
from ...models.common.config import ModelConfig

if TYPE_CHECKING:
    from torch import Tensor


class Share(NamedTuple):
    """A rank's part of an array of [heads, head_values]."""

    num_heads: int
    head_values: int
    own: range
    sends: bool = True  # of the ranks that replicate a head, only the first does


class Exchange:
    """For rows that consist of several such arrays, end to end."""

    def __init__(self, shares: Sequence[Share], value_bytes: int, shard: Shard) -> None:
        self.sharded = shard.size > 1
        self._dtype = np.dtype(f"int{8 * value_bytes}")
        self._runs: list[tuple[slice, bool]] = []
        self._width = 0
        for count, size, own, sends in shares:
            run = slice(self._width + own.start * size, self._width + own.stop * size)
            self._runs.append((run, sends))
            self._width += count * size

    def own_heads(self, data: bytes) -> NDArray[Any]:
        """[rows, this rank's values], as integers of the values' width."""
        rows = np.frombuffer(data, self._dtype).reshape(-1, self._width)
        return np.hstack([rows[:, run] for run, _ in self._runs]) if self.sharded else rows

    def all_heads(self, own: "Tensor") -> "Tensor":
        """From [rows, this rank's values]. Every rank must call this. It stays on the device."""
        if not self.sharded:
            return own
        import torch

        from ...distributed.collectives import all_reduce

        whole = own.new_zeros(len(own), self._width)
        parts = own.flatten(1).split([run.stop - run.start for run, _ in self._runs], dim=1)
        for (run, sends), part in zip(self._runs, parts, strict=True):
            if sends:
                whole[:, run] = part
        all_reduce(whole.view(torch.int32))  # as integers, so that every bit survives
        return whole


class KvExchange:
    """A row of `full` or `windowed` is a token. One of `states` is a snapshot."""

    def __init__(self, config: ModelConfig, shard: Shard, value_bytes: int) -> None:
        full: list[Share] = []
        windowed: list[Share] = []
        for spec, table in zip(config.cached_attentions, config.kv_layout.tables, strict=False):
            count, dim = spec.cache.num_kv_heads, spec.cache.head_dim
            sends = shard.heads(spec).start % (spec.num_heads // count) == 0
            (windowed if table else full).extend(
                [Share(count, dim, shard.kv_heads(spec), sends)] * 2
            )
        states = [
            Share(spec.num_key_heads, spec.state.head_values, shard.key_heads(spec))
            for spec in config.recurrences
        ]
        for indexer in config.indexers.values():
            full += [Share(1, indexer.head_dim, range(1), sends=not shard.rank)] * 2
        for history in config.histories:
            states.append(Share(1, history.state.head_values, range(1), sends=not shard.rank))
        self.full = Exchange(full, value_bytes, shard)
        self.windowed = Exchange(windowed, value_bytes, shard)
        self.states = Exchange(states, STATE_BYTES, shard)

"""Converts between the KV that plans carry, which has every head, and this rank's own heads."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ...loading.shard import Shard
from ...models.common.config import ModelConfig

if TYPE_CHECKING:
    from torch import Tensor

Kv = NDArray[Any]  # [tokens, *KvLayout.token_shape], as integers of equal width


class KvExchange:
    def __init__(self, config: ModelConfig, shard: Shard, bytes_per_value: int) -> None:
        self._shape = config.kv_layout.token_shape
        self._dtype = np.dtype(f"int{8 * bytes_per_value}")
        spec = config.attentions[0]  # the one shape means that all layers are sharded alike
        own = shard.kv_heads(spec)
        self._heads = slice(own.start, own.stop)
        self.sharded = shard.size > 1
        # Of the ranks that replicate a KV head, only the first sends it.
        self._sends = shard.heads(spec).start % (spec.num_heads // spec.cache.num_kv_heads) == 0

    def own_heads(self, data: bytes) -> Kv:
        return np.frombuffer(data, self._dtype).reshape(-1, *self._shape)[:, :, :, self._heads]

    def all_heads(self, own: "Tensor") -> "Tensor":
        """Every rank must call this. The result stays on the device."""
        if not self.sharded:
            return own
        import torch

        from ...distributed.collectives import all_reduce

        whole = own.new_zeros(len(own), *self._shape)
        if self._sends:
            whole[:, :, :, self._heads] = own
        all_reduce(whole.view(torch.int32))  # as integers, so that every bit survives
        return whole

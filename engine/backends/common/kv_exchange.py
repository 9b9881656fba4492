"""Converts between the KV that plans carry, which has every head, and this rank's own heads."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ...loading.shard import Shard
from ...models.common.config import ModelConfig

if TYPE_CHECKING:
    from torch import Tensor

# [tokens, layers, keys or values, kv_heads, head_dim], as integers of equal width
Kv = NDArray[Any]


class KvExchange:
    def __init__(self, config: ModelConfig, shard: Shard, bytes_per_value: int) -> None:
        self._shape = (config.num_hidden_layers, 2, config.num_key_value_heads, config.head_dim)
        self._dtype = np.dtype(f"int{8 * bytes_per_value}")
        self._heads = slice(shard.kv_heads.start, shard.kv_heads.stop)
        self.sharded = len(shard.heads) < config.num_attention_heads
        # Of the ranks that replicate a KV head, the first speaks for it.
        group = config.num_attention_heads // config.num_key_value_heads
        self._speaks = shard.heads.start % group == 0

    def own_heads(self, data: bytes) -> Kv:
        return np.frombuffer(data, self._dtype).reshape(-1, *self._shape)[:, :, :, self._heads]

    def all_heads(self, own: "Tensor") -> "Tensor":
        """Every rank must call this. The result stays on the device."""
        if not self.sharded:
            return own
        import torch

        from ...distributed.collectives import all_reduce

        whole = own.new_zeros(len(own), *self._shape)
        if self._speaks:
            whole[:, :, :, self._heads] = own
        all_reduce(whole.view(torch.int32))  # as integers, so that every bit survives
        return whole

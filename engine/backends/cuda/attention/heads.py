"""The kind of attention that a rank computes, which decides the modules that FlashInfer builds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ....loading.rank_setup import RankSetup
from ..sizes import PAGE_SIZE
from .layout import Windows

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True, slots=True)
class Heads:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    windows: Windows

    @staticmethod
    def of(setup: RankSetup, dtype: torch.dtype) -> "Heads":
        config, shard = setup.config, setup.shard
        kv_dtype = FP8 if setup.settings.kv_cache_dtype == "fp8" else dtype
        windows = frozenset(config.windows or [None])
        return Heads(
            len(shard.heads), len(shard.kv_heads), config.head_dim, dtype, kv_dtype, windows
        )

    def new_pool(self, num_layers: int, num_pages: int, device: torch.device) -> Tensor:
        shape = (num_layers, 2, num_pages, self.num_kv_heads, PAGE_SIZE, self.head_dim)
        return torch.empty(shape, dtype=self.kv_dtype, device=device)

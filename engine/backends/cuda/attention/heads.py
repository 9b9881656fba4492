"""The kind of attention that a rank computes, which decides the modules that FlashInfer builds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ....cache.spec import KvLayout
from ....loading.rank_setup import RankSetup
from ..sizes import PAGE_SIZE, most_split_rows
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
        *_, kv_heads, head_dim = setup.kv_layout.token_shape
        kv_dtype = FP8 if setup.settings.kv_cache_dtype == "fp8" else dtype
        return Heads(setup.num_heads, kv_heads, head_dim, dtype, kv_dtype, setup.kv_layout.windows)

    def most_split_rows(self, device: torch.device) -> int:
        """The largest batch of decodes whose long contexts FlashInfer still splits on this card."""
        num_sms = torch.cuda.get_device_properties(device).multi_processor_count
        return most_split_rows(num_sms, self.num_kv_heads)

    def new_pool(self, layout: KvLayout, num_pages: int, device: torch.device) -> Tensor:
        layers, parts, kv_heads, head_dim = layout.token_shape
        shape = (layers, parts, num_pages, kv_heads, PAGE_SIZE, head_dim)
        return torch.empty(shape, dtype=self.kv_dtype, device=device)

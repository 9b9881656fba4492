"""Moves whole pages of KV out of the pool, into it and within it, never waiting for the device."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ...step import PageId, StepPlan
from ..common.kv_exchange import KvExchange
from .sizes import PAGE_SIZE, PAGES_AT_ONCE
from .transfer import download, upload


def move_pages(
    plan: StepPlan, pool: Tensor, exchange: KvExchange, dtype: torch.dtype
) -> list[Tensor]:
    """Queue a plan's saves, loads and copies. Returns the parts of `StepResult.saved`.

    Outside the pool KV is in `dtype`, which holds every value of a narrower pool exactly.
    """
    words = pool.view(torch.int32)  # torch has few operations for fp8
    by_page = words.permute(2, 4, 0, 1, 3, 5)  # [pages, page_size, layers, k or v, kv_heads, dim]
    saved = [
        download(exchange.full.all_heads(by_page[pages].flatten(0, 1).view(pool.dtype).to(dtype)))
        for pages in _batches(plan.page_saves, pool)
    ]
    if plan.page_loads:
        loaded = exchange.full.own_heads(plan.loaded)
        for index, pages in enumerate(_batches(plan.page_loads, pool)):
            part = loaded[index * PAGES_AT_ONCE * PAGE_SIZE :][: len(pages) * PAGE_SIZE]
            kv = _narrowed(upload(part, pool.device).view(dtype), pool.dtype)
            by_page[pages] = kv.view(torch.int32).view(-1, *by_page.shape[1:])
    for pairs in _batches(plan.page_copies, pool):
        words.index_copy_(2, pairs[:, 1], words.index_select(2, pairs[:, 0]))
    return saved


def _narrowed(kv: Tensor, dtype: torch.dtype) -> Tensor:
    """KV from a wider pool may be out of range, which torch would turn into NaN."""
    largest = torch.finfo(dtype).max
    return kv if kv.dtype == dtype else kv.clamp_(-largest, largest).to(dtype)


def _batches(pages: list[PageId] | list[tuple[PageId, PageId]], pool: Tensor) -> Iterator[Tensor]:
    for start in range(0, len(pages), PAGES_AT_ONCE):
        yield upload(np.array(pages[start : start + PAGES_AT_ONCE], np.int64), pool.device)

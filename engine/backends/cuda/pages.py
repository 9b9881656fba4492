"""Moves whole pages of KV out of the pool, into it and within it, never waiting for the device."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from ...step import PageId, StepPlan
from ..kv_exchange import KvExchange
from .attention import PAGE_SIZE
from .transfer import download, upload

PAGES_AT_ONCE = 16  # they pass through temporaries, which start-up has left room for


def move_pages(plan: StepPlan, pool: Tensor, exchange: KvExchange) -> list[Tensor]:
    """Queue a plan's saves, loads and copies. Returns the parts of `StepResult.saved`."""
    by_page = pool.permute(2, 4, 0, 1, 3, 5)  # [pages, page_size, layers, k or v, kv_heads, dim]
    saved = [
        download(exchange.all_heads(by_page[pages].flatten(0, 1)))
        for pages in _batches(plan.page_saves, pool)
    ]
    if plan.page_loads:
        loaded = exchange.own_heads(plan.loaded)
        for index, pages in enumerate(_batches(plan.page_loads, pool)):
            part = loaded[index * PAGES_AT_ONCE * PAGE_SIZE :][: len(pages) * PAGE_SIZE]
            by_page[pages] = upload(part, pool.device).view(pool.dtype).view(-1, *by_page.shape[1:])
    for pairs in _batches(plan.page_copies, pool):
        pool.index_copy_(2, pairs[:, 1], pool.index_select(2, pairs[:, 0]))
    return saved


def _batches(pages: list[PageId] | list[tuple[PageId, PageId]], pool: Tensor) -> Iterator[Tensor]:
    for start in range(0, len(pages), PAGES_AT_ONCE):
        yield upload(np.array(pages[start : start + PAGES_AT_ONCE], np.int64), pool.device)

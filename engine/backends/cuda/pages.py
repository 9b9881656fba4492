"""Moves KV and state out of the pool, into it and within it, never waiting for the device."""

from collections.abc import Iterator, Sequence
from math import gcd
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...step import PageId, StepPlan, StepResult
from ..common.kv_exchange import Exchange, KvExchange
from .host_pages import HostPages
from .pool import Pool
from .sizes import PAGE_SIZE, PAGES_AT_ONCE
from .transfer import download, upload

Pages = Sequence[PageId] | Sequence[Sequence[PageId]]


class Saved(NamedTuple):
    """On its way to the host. KV is in parts."""

    pages: list[Tensor]
    windows: list[Tensor]
    snapshots: list[Tensor]

    def read_into(self, result: StepResult) -> None:
        result.saved, result.saved_windows = _bytes(*self.pages), _bytes(*self.windows)
        result.saved_snapshots = list(map(_bytes, self.snapshots))


class PageMover:
    """Outside the pool KV is in `dtype`, which holds every value of a narrower pool exactly."""

    def __init__(
        self, pool: Pool, exchange: KvExchange, dtype: torch.dtype, host: HostPages
    ) -> None:
        self._pool, self._exchange, self._host = pool, exchange.states, host
        self._words = pool.pages.view(torch.int32)  # torch has few operations for fp8
        self._states = pool.paged_states.view(torch.int32)
        windows = range(1, 1 + pool.layout.num_window_tables)
        self._full = _Tables(pool, range(1), exchange.full, dtype)
        self._windowed = _Tables(pool, windows, exchange.windowed, dtype) if windows else None

    def move(self, plan: StepPlan) -> Saved:
        """Queues all that a plan does before its forward pass."""
        full, windowed, words = self._full, self._windowed, self._words
        saved = Saved(
            full.save(plan.page_saves, self._host),
            windowed.save(plan.window_saves, self._host) if windowed else [],
            list(map(self._save_snapshot, plan.snapshot_saves)),
        )
        self._host.start(plan)
        full.load(plan.page_loads, plan.loaded)
        if windowed:
            windowed.load(plan.window_loads, plan.loaded_windows)
        for pages, data in plan.snapshot_loads:
            self._load_snapshot(pages, data)
        for pairs in _batches(plan.page_copies, words.device):
            words.index_copy_(0, pairs[:, 1], words.index_select(0, pairs[:, 0]))
        for copy in plan.snapshots:
            words.index_copy_(0, self._own(copy.pages), self._states[copy.slot])
        for copy in plan.restores:
            torch.index_select(words, 0, self._own(copy.pages), out=self._states[copy.slot])
        return saved

    def _save_snapshot(self, pages: list[PageId]) -> Tensor:
        if (words := self._host.gathered(pages)) is None:
            words = self._words.index_select(0, self._own(pages))
        own = words.view(1, -1)[:, : self._pool.layout.state_values]
        return download(self._exchange.all_heads(own))

    def _load_snapshot(self, pages: list[PageId], data: bytes) -> None:
        own = upload(self._exchange.own_heads(data)[0], self._words.device)
        padded = torch.nn.functional.pad(own, (0, self._states[0].numel() - len(own)))
        self._words.index_copy_(0, self._own(pages), padded.view_as(self._states[0]))

    def _own(self, pages: list[PageId]) -> Tensor:
        """A rank with fewer heads than another may need only the first of a snapshot's pages."""
        return upload(np.array(pages[: self._states.shape[1]], np.int64), self._words.device)


class _Tables:
    """Saves and loads the layers of some page tables, given the same tokens' page in each.

    KV is reordered in one gather, by runs of values that are neighbours in both layouts.
    """

    def __init__(self, pool: Pool, tables: range, exchange: Exchange, dtype: torch.dtype) -> None:
        self._exchange, self._dtype, self._kv_dtype = exchange, dtype, pool.pages.dtype
        self._device, self._num_tables = pool.pages.device, len(tables)
        run = gcd(*(layer.head_dim for layer in pool.layout.layers))
        self._runs = pool.pages.unflatten(1, (-1, run)).view(torch.int32)
        width = pool.pages.shape[1]
        numbers = pool.caches_in(torch.arange(width, dtype=torch.int32)[None])
        by_token = [  # [page_size, a layer's values], counted through one page of each table
            cache[:, 0, ..., ::run].movedim(2, 0).flatten(1) + tables.index(place.table) * width
            for cache, place in zip(numbers, pool.places, strict=True)
            if place.table in tables
        ]
        starts = torch.cat(by_token, dim=1).flatten().long().to(self._device)
        self._token_words = len(starts) // PAGE_SIZE * self._runs.shape[2]
        self._table_of, self._run_of = starts // width, starts % width // run

    def save(self, pages: Pages, host: HostPages) -> list[Tensor]:
        parts = []
        for start in range(0, len(pages), PAGES_AT_ONCE):
            runs, batch = self._runs, np.array(pages[start : start + PAGES_AT_ONCE], np.int64)
            if (copy := host.gathered(batch.ravel().tolist())) is not None:
                runs, batch = copy.view(-1, *runs.shape[1:]), np.arange(batch.size)
            kv = runs[self._index(upload(batch, self._device))].view(-1, self._token_words)
            parts.append(
                download(self._exchange.all_heads(kv.view(self._kv_dtype).to(self._dtype)))
            )
        return parts

    def load(self, pages: Pages, data: bytes) -> None:
        if not pages:
            return
        tokens = self._exchange.own_heads(data)
        for index, batch in enumerate(_batches(pages, self._device)):
            part = tokens[index * PAGES_AT_ONCE * PAGE_SIZE :][: len(batch) * PAGE_SIZE]
            kv = _narrowed(upload(part, self._device).view(self._dtype), self._kv_dtype)
            shape = len(batch), -1, self._runs.shape[2]
            self._runs[self._index(batch)] = kv.view(torch.int32).view(shape)

    def _index(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        return batch.view(-1, self._num_tables)[:, self._table_of], self._run_of


def _narrowed(kv: Tensor, dtype: torch.dtype) -> Tensor:
    """KV from a wider pool may be out of range, which torch would turn into NaN."""
    largest = torch.finfo(dtype).max
    return kv if kv.dtype == dtype else kv.clamp_(-largest, largest).to(dtype)


def _batches(pages: Pages, device: torch.device) -> Iterator[Tensor]:
    for start in range(0, len(pages), PAGES_AT_ONCE):
        yield upload(np.array(pages[start : start + PAGES_AT_ONCE], np.int64), device)


def _bytes(*parts: Tensor) -> bytes:
    return b"".join(part.view(torch.uint8).numpy().data for part in parts)

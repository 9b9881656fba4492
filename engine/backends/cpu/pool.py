"""Moves KV and state out of the native pool, into it and within it."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ...step import PageId, Slot
from ..common.kv_exchange import Exchange, KvExchange
from ._native import Storage

Words = NDArray[np.int32]


class NativePool:
    """Implements `common.threaded.Pool`."""

    def __init__(self, storage: Storage, exchange: KvExchange) -> None:
        self._storage, self._exchange = storage, exchange
        self._pages, self._states = storage.pages(), storage.states()

    def save_pages(self, pages: list[PageId]) -> bytes:
        return _bytes(self._exchange.full, self._storage.save(0, [[page] for page in pages]))

    def load_pages(self, pages: list[PageId], data: bytes) -> None:
        self._storage.load(0, [[page] for page in pages], self._exchange.full.own_heads(data))

    def save_windows(self, pages: list[list[PageId]]) -> bytes:
        return _bytes(self._exchange.windowed, self._storage.save(1, pages))

    def load_windows(self, pages: list[list[PageId]], data: bytes) -> None:
        self._storage.load(1, pages, self._exchange.windowed.own_heads(data))

    def save_snapshot(self, pages: list[PageId]) -> bytes:
        return _bytes(
            self._exchange.states, self._pages[pages].reshape(1, -1)[:, : self._states.shape[1]]
        )

    def load_snapshot(self, pages: list[PageId], data: bytes) -> None:
        for page, piece in self._pieces(pages, self._exchange.states.own_heads(data)[0]):
            page[:] = piece

    def copy_page(self, source: PageId, destination: PageId) -> None:
        self._pages[destination] = self._pages[source]

    def take_snapshot(self, slot: Slot, pages: list[PageId]) -> None:
        for page, piece in self._pieces(pages, self._states[slot]):
            page[:] = piece

    def restore_snapshot(self, slot: Slot, pages: list[PageId]) -> None:
        for page, piece in self._pieces(pages, self._states[slot]):
            piece[:] = page

    def _pieces(self, pages: list[PageId], state: Words) -> Iterator[tuple[Words, Words]]:
        """The part of each page that a state takes, and that part of the state."""
        size = self._pages.shape[1]
        for index, page in enumerate(pages):
            piece = state[index * size : (index + 1) * size]
            yield self._pages[page, : len(piece)], piece


def _bytes(exchange: Exchange, own: NDArray[np.int16] | Words) -> bytes:
    if not exchange.sharded:
        return own.tobytes()
    from torch import from_numpy

    return exchange.all_heads(from_numpy(own)).numpy().tobytes()

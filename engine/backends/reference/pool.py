"""The pages and the slots' states, as plain tensors."""

from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import Tensor

from ....ipc.sequences import EngineInfo
from ...loading.rank_setup import RankSetup
from ...step import PageId, Slot
from ..common.kv_exchange import Exchange, KvExchange


class ReferencePool:
    """Implements `common.threaded.Pool`."""

    def __init__(self, setup: RankSetup, info: EngineInfo, dtype: torch.dtype) -> None:
        self._layout = layout = setup.kv_layout
        self._exchange = KvExchange(setup.config, setup.shard, dtype.itemsize)
        self.places, width = layout.places(lambda layer: layer.num_values)
        self._pages = torch.empty(
            info.num_pages, info.page_size, width, dtype=dtype, device=setup.device
        )
        self._host = torch.empty(info.num_host_pages, info.page_size, width, dtype=dtype)
        self._states = torch.empty(info.num_slots, layout.state_values, device=setup.device)
        self._state_starts = [0, *accumulate(state.num_values for state in layout.states)]
        self._widths = [0] * (1 + layout.num_window_tables)  # that each table's layers fill
        for layer, place in zip(layout.layers, self.places, strict=True):
            self._widths[place.table] += layer.num_values

    def cache(self, index: int) -> Tensor:
        """[keys or values, pages * page_size, kv_heads, head_dim]."""
        layer, start = self._layout.layers[index], self.places[index].offset
        own = self._pages.flatten(0, 1)[:, start : start + layer.num_values]
        return torch.unflatten(own, 1, layer.token_shape).transpose(0, 1)

    def state(self, slot: Slot, index: int) -> Tensor:
        return self._states[slot, self._state_starts[index] : self._state_starts[index + 1]]

    def save_pages(self, pages: list[PageId]) -> bytes:
        return _bytes(self._exchange.full, self._read(pages)[..., : self._widths[0]].flatten(0, 1))

    def load_pages(self, pages: list[PageId], data: bytes) -> None:
        self._pages[pages, :, : self._widths[0]] = self._tokens(self._exchange.full, data)

    def save_windows(self, pages: list[list[PageId]]) -> bytes:
        tables = zip(zip(*pages, strict=True), self._widths[1:], strict=True)
        own = torch.cat([self._read(each)[..., :width] for each, width in tables], dim=2)
        return _bytes(self._exchange.windowed, own.flatten(0, 1))

    def load_windows(self, pages: list[list[PageId]], data: bytes) -> None:
        parts = self._tokens(self._exchange.windowed, data).split(self._widths[1:], dim=2)
        for each, part in zip(zip(*pages, strict=True), parts, strict=True):
            self._pages[list(each), :, : part.shape[2]] = part

    def save_snapshot(self, pages: list[PageId]) -> bytes:
        return _bytes(self._exchange.states, self._read_snapshot(pages)[None])

    def load_snapshot(self, pages: list[PageId], data: bytes) -> None:
        own = torch.tensor(self._exchange.states.own_heads(data), device=self._pages.device)
        self._write_snapshot(pages, own[0])

    def copy_page(self, source: PageId, destination: PageId) -> None:
        self._page(destination).copy_(self._page(source))

    def take_snapshot(self, slot: Slot, pages: list[PageId]) -> None:
        self._write_snapshot(pages, self._states[slot])

    def restore_snapshot(self, slot: Slot, pages: list[PageId]) -> None:
        self._states[slot] = self._read_snapshot(pages)

    def _page(self, page: PageId) -> Tensor:
        count = len(self._pages)
        return self._pages[page] if page < count else self._host[page - count]

    def _read(self, pages: Iterable[PageId]) -> Tensor:
        return torch.stack([self._page(page).to(self._pages.device) for page in pages])

    def _read_snapshot(self, pages: list[PageId]) -> Tensor:
        return self._read(pages).flatten().view(torch.float32)[: self._layout.state_values]

    def _write_snapshot(self, pages: list[PageId], state: Tensor) -> None:
        padded = self._pages[pages]
        padded.flatten().view(state.dtype)[: len(state)] = state
        self._pages[pages] = padded

    def _tokens(self, exchange: Exchange, data: bytes) -> Tensor:
        own = torch.tensor(exchange.own_heads(data), device=self._pages.device)
        return torch.unflatten(own.view(self._pages.dtype), 0, (-1, self._pages.shape[1]))


def _bytes(exchange: Exchange, own: Tensor) -> bytes:
    return exchange.all_heads(own).contiguous().view(torch.uint8).cpu().numpy().tobytes()

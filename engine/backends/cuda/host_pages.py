"""The host tier's pages, which a side stream copies to and from the pool while steps run."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import chain
from threading import Thread
from weakref import ref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....ipc.errors import StartupError
from ....ipc.sequences import EngineInfo
from ...hardware.pinned import pinned_bytes
from ...step import PageId, StepPlan
from ..common.batch import PageTable

log = logging.getLogger(__name__)

# Pinning many GB takes seconds, so a thread does it while the server starts to serve.
# Other calls to the driver may wait for one slab. The scheduler uses the lowest pages first.
SLAB_BYTES = 128 << 20


class HostPages:
    """Copies whose pool page a step uses come before it. The others run beside it."""

    def __init__(self, info: EngineInfo, pool: Tensor, tables: list[PageTable]) -> None:
        """`pool` is [pages, words]. The caller keeps `tables` up to date."""
        self._first, self._pool, self._tables = info.num_pages, pool, tables
        self._slab_pages = max(SLAB_BYTES // pool[0].nbytes, 1)
        starts = range(0, info.num_host_pages, self._slab_pages)
        counts = [min(self._slab_pages, info.num_host_pages - start) for start in starts]
        self._slabs: list[Future[Tensor]] = [Future() for _ in counts]
        self._stream = torch.cuda.Stream(pool.device)
        self._is_copying = False
        if slabs := list(zip(map(ref, self._slabs), counts, strict=True)):
            Thread(target=_allocate, args=(slabs, pool.shape[1], pool.device), daemon=True).start()

    def gathered(self, pages: Sequence[PageId]) -> Tensor | None:
        """A copy of these pages on the device, unless all of them are in the pool."""
        if max(pages) < self._first:
            return None
        copy = self._pool.new_empty(len(pages), self._pool.shape[1])
        for row, page in zip(copy, pages, strict=True):
            row.copy_(self._page(page), non_blocking=True)
        return copy

    def start(self, plan: StepPlan) -> None:
        """Queue its `host_saves` and `host_loads`, behind all that is queued so far."""
        if not (moves := plan.host_saves + plan.host_loads):
            return
        is_used = self._used_by(plan)
        self._copy([move for move in moves if is_used[min(move)]])
        self.join()
        self._copy([move for move in moves if not is_used[min(move)]])

    def join(self) -> None:
        """Whatever is queued from now on waits for the copies."""
        if self._is_copying:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._is_copying = False

    def _copy(self, moves: list[tuple[PageId, PageId]]) -> None:
        if moves:
            self._is_copying = True
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                for source, destination in moves:
                    self._page(destination).copy_(self._page(source), non_blocking=True)

    def _used_by(self, plan: StepPlan) -> NDArray[np.bool_]:
        """For each page of the pool, whether the rest of the step may read or write it."""
        is_used = np.zeros(len(self._pool), bool)
        named = chain(
            plan.page_loads,
            *plan.window_loads,
            *(pages for pages, _ in plan.snapshot_loads),
            *plan.page_copies,
            *(copy.pages for copy in plan.snapshots + plan.restores),
        )
        is_used[np.fromiter(named, np.intp)] = True
        lengths = {chunk.slot: chunk.start + len(chunk.tokens) for chunk in plan.chunks}
        for index, slot in enumerate(plan.decode_slots):
            lengths[slot] = plan.decode_positions[index] + 1 + len(plan.drafts.get(index, ()))
        for table in self._tables:
            for slot, length in lengths.items():
                is_used[table.pages[slot, : -(-length // table.page_size)]] = True
        return is_used

    def _page(self, page: PageId) -> Tensor:
        if page < self._first:
            return self._pool[page]
        slab, index = divmod(page - self._first, self._slab_pages)
        return self._slabs[slab].result()[index]


def _allocate(
    slabs: list[tuple["ref[Future[Tensor]]", int]], width: int, device: torch.device
) -> None:
    """Each with so many pages, for as long as its runner lives."""
    can_pin = True
    for reference, count in slabs:
        if (slab := reference()) is None:
            return
        try:
            memory = _pinned(4 * count * width, device) if can_pin else None
            if memory is None:
                can_pin, memory = False, torch.empty(4 * count * width, dtype=torch.uint8)
            slab.set_result(memory.view(torch.int32).view(count, width))
        except Exception as error:
            slab.set_exception(error)


def _pinned(num_bytes: int, device: torch.device) -> Tensor | None:
    with suppress(StartupError), torch.cuda.device(device):
        return pinned_bytes(num_bytes, device)
    log.warning(
        "WARNING: not all of --cache-ram can be pinned, so steps will wait for some of its copies"
    )
    return None

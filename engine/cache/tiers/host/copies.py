"""Has steps copy evicted pages to host memory, each before it is overwritten."""

from collections import deque

from ....step import PageId, StepPlan
from ...saver import written_pages
from ...tier import Source
from .contents import HostBlock


class Copies:
    """Unlike a save for the disk, a copy needs no buffer, so none is ever dropped."""

    def __init__(self, page_size: int, step_pages: int) -> None:
        """A step gets `step_pages` of them, or more if it overwrites more."""
        self._page_size, self._step_pages = page_size, step_pages
        self._queue: dict[HostBlock, list[PageId]] = {}  # with their pages in the pool
        self._readers: dict[PageId, list[HostBlock]] = {}  # the queued blocks of each such page
        # A snapshot's last tokens may be in a running sequence's page, which the coming step fills.
        self._partial: dict[PageId, list[HostBlock]] = {}
        self._in_flight: deque[list[HostBlock]] = deque()  # by step

    def __bool__(self) -> bool:
        return bool(self._queue or self._in_flight)

    def add(self, block: HostBlock, source: Source, is_kv: bool) -> None:
        self._queue[block] = source.pages
        for page in source.pages:
            self._readers.setdefault(page, []).append(block)
        if is_kv and source.piece.end % self._page_size:
            self._partial.setdefault(source.pages[-1], []).append(block)

    def cancel(self, block: HostBlock) -> None:
        for page in self._queue.pop(block, ()):
            self._readers[page].remove(block)
            if not self._readers[page]:
                del self._readers[page]

    def note_eviction(self, page: PageId) -> None:
        """Whatever the coming step writes there is no longer what was offered."""
        self._partial.pop(page, None)

    def plan(self, plan: StepPlan) -> None:
        partial, self._partial = self._partial, {}
        if not self._queue:
            return
        written = list(written_pages(plan))
        unready = {block for page in written for block in partial.get(page, ())}
        at_risk = dict.fromkeys(block for page in written for block in self._readers.get(page, ()))
        started = []
        for block in at_risk | self._queue:
            if block not in at_risk and len(plan.host_saves) >= self._step_pages:
                break
            if block not in unready:
                plan.host_saves += zip(self._queue[block], block.pages, strict=True)
                self.cancel(block)
                started.append(block)
        if started:
            self._in_flight.append(started)

    def commit(self) -> list[HostBlock]:
        """Those that the oldest step with any has copied."""
        return self._in_flight.popleft()

    def abandon_steps(self) -> None:
        self._in_flight.clear()

"""Copies KV and snapshots out of the pool, a bounded amount in each step."""

from collections import OrderedDict
from collections.abc import Callable, Container, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from ..step import PageId, StepPlan, StepResult
from ..tasks import TaskLoop, wait
from .pieces import Piece, PieceSizes
from .tier import Source, Spill

STEP_BYTES = 16 << 20  # that one step moves in each direction, unless a single piece is larger
# These two grow by the size of a snapshot, which is of no use unless all of it is saved.
MAX_STEP_BYTES = 64 << 20  # when the pages would otherwise be overwritten first
MAX_BUFFERED_BYTES = 256 << 20  # out of the pool and not yet written


class DroppedError(Exception):
    """The pages were needed again before the tier could take them."""


@dataclass(slots=True, eq=False)
class Save:
    """Pages to copy out. Once a step has read them, `write` gets what they hold on `thread`."""

    sources: list[Source]
    num_bytes: int
    thread: Executor
    write: Callable[[memoryview], None]
    done: Future[None] = field(default_factory=Future)

    @property
    def pages(self) -> set[PageId]:
        return {page for source in self.sources for page in source.pages}


class Saver:
    """An evicted page keeps its KV until a step writes to it, so its save can wait until then."""

    def __init__(self, page_size: int, sizes: PieceSizes, tasks: TaskLoop) -> None:
        self.page_size, self._sizes = page_size, sizes
        self._snapshot_bytes = sizes.num_bytes(*sizes.snapshots([sizes.window + 1]))
        self._tasks = tasks
        self._queue: OrderedDict[Save, None] = OrderedDict()
        self._readers: dict[PageId, list[Save]] = {}  # the queued saves of each page
        # For pages that may be overwritten, those saves that are for what they hold now.
        self._at_risk: dict[PageId, list[Save]] = {}
        self._newest: list[Save] = []  # queued since the last plan
        self._num_buffered_bytes = 0

    @property
    def congested(self) -> bool:
        return self._num_buffered_bytes >= MAX_BUFFERED_BYTES // 2

    @property
    def has_time(self) -> bool:
        """For saves that can wait, and so must not congest it."""
        num_queued_bytes = sum(save.num_bytes for save in self._queue)
        return self._num_buffered_bytes + num_queued_bytes < 2 * STEP_BYTES

    def save(
        self, spill: Spill, piece: Piece, thread: Executor, write: Callable[[memoryview], None]
    ) -> Future[None]:
        """The future raises what writing does, or `DroppedError`."""
        sources = spill.sources(piece, self.page_size)
        num_bytes = self._sizes.num_bytes(*(self._padded(source.piece) for source in sources))
        save = Save(sources, num_bytes, thread, write)
        self._queue[save] = None
        self._newest.append(save)
        for page in save.pages:
            self._readers.setdefault(page, []).append(save)
        return save.done

    def note_eviction(self, page: PageId) -> None:
        """What it holds may be overwritten from now on."""
        if page in self._readers:
            self._at_risk[page] = list(self._readers[page])

    def plan(self, plan: StepPlan) -> list[Save]:
        """Add saves to a plan that is otherwise complete."""
        if not self._queue:
            return []
        saves, num_bytes, more = [], 0, self._snapshot_bytes
        written = dict.fromkeys(written_pages(plan))
        unready = set(filter(partial(self._is_unready, written), self._newest))
        self._newest.clear()
        for save in [save for page in written for save in self._at_risk.get(page, ())]:
            if save not in self._queue:
                continue
            has_room = self._num_buffered_bytes < MAX_BUFFERED_BYTES + more
            if has_room and num_bytes < MAX_STEP_BYTES + more and save not in unready:
                saves.append(self._start(save, plan))
                num_bytes += save.num_bytes
            else:
                self._dequeue(save)
                save.done.set_exception(DroppedError())
        while self._queue and not self.congested and num_bytes < STEP_BYTES:
            if (save := next(iter(self._queue))) in unready:
                break
            saves.append(self._start(save, plan))
            num_bytes += save.num_bytes
        return saves

    def commit(self, saves: list[Save], result: StepResult) -> None:
        states = iter(result.saved_snapshots)
        unread = {
            self._sizes.kv: memoryview(result.saved),
            "window": memoryview(result.saved_windows),
        }
        for save in saves:
            views = []
            for piece, _ in save.sources:
                if piece.kind == "state":
                    views.append(memoryview(next(states)))
                    continue
                padded, data = self._padded(piece), unread[piece.kind]
                skipped = self._sizes.num_bytes(padded._replace(end=piece.start))
                views.append(data[skipped:][: self._sizes.num_bytes(piece)])
                unread[piece.kind] = data[self._sizes.num_bytes(padded) :]
            self._tasks.spawn(self._finish(save, save.thread.submit(_write, save, views)))

    def _is_unready(self, written: Container[PageId], save: Save) -> bool:
        """A snapshot's last tokens may be in a running sequence's page, which this step fills."""
        piece, pages = save.sources[-1]
        is_partial = piece.kind == self._sizes.kv and piece.end % self.page_size > 0
        return is_partial and pages[-1] in written and save not in self._at_risk.get(pages[-1], ())

    def _padded(self, piece: Piece) -> Piece:
        """To whole pages, as a step moves it."""
        kind, start, end = piece
        size = 1 if kind == "state" else self.page_size
        return Piece(kind, start - start % size, end + -end % size)

    def _start(self, save: Save, plan: StepPlan) -> Save:
        self._dequeue(save)
        for source in save.sources:
            if source.piece.kind == "state":
                plan.snapshot_saves.append(source.pages)
            elif source.piece.kind == "window":
                plan.window_saves += source.by_tokens(self.page_size)
            else:
                plan.page_saves += source.pages
        self._num_buffered_bytes += save.num_bytes
        return save

    def _dequeue(self, save: Save) -> None:
        for page in save.pages:
            self._readers[page].remove(save)
            if not self._readers[page]:
                del self._readers[page]
                self._at_risk.pop(page, None)
        del self._queue[save]

    async def _finish(self, save: Save, writing: Future[None]) -> None:
        try:
            await wait(writing)
            save.done.set_result(None)
        except Exception as error:
            # Its traceback would keep the KV in memory until the next garbage collection.
            save.done.set_exception(error.with_traceback(None))
        self._num_buffered_bytes -= save.num_bytes


def written_pages(plan: StepPlan) -> Iterator[PageId]:
    """A page that changes hands is first written by a step that names it in one of these."""
    return chain(
        loaded_pages(plan),
        (destination for _, destination in plan.host_saves + plan.page_copies),
        *(copy.pages for copy in plan.snapshots),
        *(update.pages for update in plan.page_updates),
    )


def loaded_pages(plan: StepPlan) -> Iterator[PageId]:
    return chain(
        (destination for _, destination in plan.host_loads),
        plan.page_loads,
        *plan.window_loads,
        *(pages for pages, _ in plan.snapshot_loads),
    )


def _write(save: Save, views: list[memoryview]) -> None:
    save.write(views[0] if len(views) == 1 else memoryview(b"".join(views)))

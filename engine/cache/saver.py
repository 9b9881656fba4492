"""Copies KV out of the pool, a bounded amount in each step."""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from itertools import chain

from ..step import PageId, StepPlan
from ..tasks import TaskLoop, wait

STEP_BYTES = 16 << 20  # of KV that one step moves in each direction
MAX_STEP_BYTES = 64 << 20  # when the pages would otherwise be overwritten first
MAX_BUFFERED_BYTES = 256 << 20  # out of the pool and not yet written


class DroppedError(Exception):
    """The pages were needed again before the tier could take them."""


@dataclass(slots=True, eq=False)
class Save:
    """Pages to copy out. Once a step has read them, `write` gets their KV on `thread`."""

    pages: list[PageId]
    num_tokens: int
    thread: Executor
    write: Callable[[memoryview], None]
    done: Future[None] = field(default_factory=Future)


class Saver:
    """An evicted page keeps its KV until a step writes to it, so its save can wait until then."""

    def __init__(self, page_size: int, token_bytes: int, tasks: TaskLoop) -> None:
        self._token_bytes = token_bytes
        self._page_bytes = page_size * token_bytes
        self._tasks = tasks
        self._queue: OrderedDict[Save, None] = OrderedDict()
        self._readers: dict[PageId, list[Save]] = {}  # the queued saves of each page
        self._evicted: set[PageId] = set()  # those of `_readers` that may be overwritten
        self._num_buffered_bytes = 0

    @property
    def congested(self) -> bool:
        return self._num_buffered_bytes >= MAX_BUFFERED_BYTES // 2

    def save(self, save: Save) -> Future[None]:
        """The future raises what writing does, or `DroppedError`."""
        self._queue[save] = None
        for page in save.pages:
            self._readers.setdefault(page, []).append(save)
        return save.done

    def note_eviction(self, page: PageId) -> None:
        if page in self._readers:
            self._evicted.add(page)

    def plan(self, plan: StepPlan) -> list[Save]:
        """Add saves to a plan that is otherwise complete."""
        if not self._queue:
            return []
        saves = []
        # A page that changes hands is first written by a step that loads it or puts it in a table.
        written = chain(plan.page_loads, *(update.pages for update in plan.page_updates))
        for page in filter(self._evicted.__contains__, written):
            for save in list(self._readers[page]):
                num_bytes = len(plan.page_saves) * self._page_bytes
                if num_bytes < MAX_STEP_BYTES and self._num_buffered_bytes < MAX_BUFFERED_BYTES:
                    saves.append(self._start(save, plan))
                else:
                    self._dequeue(save)
                    save.done.set_exception(DroppedError())
        while self._queue and not self.congested:
            if len(plan.page_saves) * self._page_bytes >= STEP_BYTES:
                break
            saves.append(self._start(next(iter(self._queue)), plan))
        return saves

    def commit(self, saves: list[Save], saved: bytes) -> None:
        offset = 0
        for save in saves:
            kv = memoryview(saved)[offset : offset + save.num_tokens * self._token_bytes]
            offset += len(save.pages) * self._page_bytes
            self._tasks.spawn(self._finish(save, save.thread.submit(save.write, kv)))

    def _start(self, save: Save, plan: StepPlan) -> Save:
        self._dequeue(save)
        plan.page_saves += save.pages
        self._num_buffered_bytes += len(save.pages) * self._page_bytes
        return save

    def _dequeue(self, save: Save) -> None:
        for page in save.pages:
            self._readers[page].remove(save)
            if not self._readers[page]:
                del self._readers[page]
                self._evicted.discard(page)
        del self._queue[save]

    async def _finish(self, save: Save, writing: Future[None]) -> None:
        try:
            await wait(writing)
            save.done.set_result(None)
        except Exception as error:
            # Its traceback would keep the KV in memory until the next garbage collection.
            save.done.set_exception(error.with_traceback(None))
        self._num_buffered_bytes -= len(save.pages) * self._page_bytes

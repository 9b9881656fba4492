"""Coroutines on the scheduler's thread, for work that spans several steps or waits for files."""

import threading
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from functools import partial
from types import coroutine
from typing import Any, TypeVar

T = TypeVar("T")
Job = Coroutine[Any, None, T]


@coroutine
def wait(future: Future[T]) -> Generator[Future[T], None, T]:
    """The only way in which a task may pause."""
    if not future.done():
        yield future
    return future.result()


class TaskLoop:
    """Tasks run only between steps, so they need no locks. An error that one raises is fatal."""

    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` is called on another thread when a task can go on."""
        self.num_unfinished = 0
        self._wake = wake
        self._thread = threading.current_thread()
        self._ready: deque[tuple[Job[Any], Future[Any]]] = deque()
        self._next_turn: Future[None] | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._ready or self._next_turn)

    def spawn(self, job: Job[T]) -> Future[T]:
        result: Future[T] = Future()
        self.num_unfinished += 1
        self._ready.append((job, result))
        return result

    def next_turn(self) -> Future[None]:
        """For a long task to wait for, so that steps go on."""
        self._next_turn = self._next_turn or Future()
        return self._next_turn

    def run(self) -> None:
        if turn := self._next_turn:
            self._next_turn = None
            turn.set_result(None)
        while self._ready:
            job, result = self._ready.popleft()
            try:
                job.send(None).add_done_callback(partial(self._make_ready, job, result))
            except StopIteration as stop:
                self.num_unfinished -= 1
                result.set_result(stop.value)

    def _make_ready(self, job: Job[T], result: Future[T], _: object) -> None:
        self._ready.append((job, result))
        if threading.current_thread() is not self._thread:
            self._wake()

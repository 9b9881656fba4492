"""Work on the files that hold users' prompts, which stay private and never hang a process."""

import errno
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, BinaryIO, ParamSpec, TypeVar

log = logging.getLogger(__name__)

SECONDS_UNTIL_HUNG = 20.0
SECONDS_OF_REST = 60.0  # from a hang until new threads try again
MAX_HUNG_THREADS = 8  # nothing can end them, so with this many no more are tried

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class DiskHungError(OSError):
    def __init__(self) -> None:
        super().__init__(errno.ETIMEDOUT, "the disk does not answer")


@dataclass(slots=True, eq=False)
class _Job:
    work: Callable[[], Any]
    future: Future[Any]
    deadline: float = inf
    is_given_up: bool = False


_current = threading.local()


def private(path: str | Path, flags: int) -> int:
    """An `opener` by which a new file is its user's alone."""
    return os.open(path, flags, 0o600)


def create(path: Path) -> BinaryIO:
    return open(path, "wb", opener=private)


def note_progress() -> None:
    """Starts a long job's time afresh. Raises if it was given up, as later jobs have passed it."""
    if job := getattr(_current, "job", None):
        if job.is_given_up:
            raise DiskHungError
        job.deadline = time.monotonic() + SECONDS_UNTIL_HUNG


@contextmanager
def untimed() -> Iterator[None]:
    """For a part of a job that may take any time."""
    if job := getattr(_current, "job", None):
        job.deadline = inf
    try:
        yield
    finally:
        note_progress()


class FileThreads(Executor):
    """Starts jobs in order. When one hangs, it and all that wait fail with `DiskHungError`.

    So do new ones, until it returns or the disk has had a rest. No exit waits for these threads.
    """

    def __init__(self, num_threads: int, purpose: str) -> None:
        self._max_threads, self._purpose = num_threads, purpose
        self._lock = threading.Lock()
        self._has_jobs = threading.Condition(self._lock)
        self._queue: deque[_Job] = deque()
        self._running: set[_Job] = set()
        self._num_threads = self._num_hung = 0
        self._rests_until = 0.0
        self._is_watched = False

    def submit(
        self,
        function: Callable[Parameters, Result],
        /,
        *arguments: Parameters.args,
        **keywords: Parameters.kwargs,
    ) -> Future[Result]:
        job = _Job(partial(function, *arguments, **keywords), Future())
        with self._lock:
            if time.monotonic() < self._rests_until or self._num_hung >= MAX_HUNG_THREADS:
                job.future.set_exception(DiskHungError())
                return job.future
            self._queue.append(job)
            self._has_jobs.notify()
            if self._num_threads < min(self._max_threads, len(self._queue) + len(self._running)):
                self._num_threads += 1
                threading.Thread(target=self._work, name=self._purpose, daemon=True).start()
            if not self._is_watched:
                self._is_watched = True
                threading.Thread(target=self._watch, name="disk watch", daemon=True).start()
        return job.future

    def _work(self) -> None:
        while self._run_next():
            pass
        log.warning("the disk answers again, for %s", self._purpose)

    def _run_next(self) -> bool:
        """False if another thread has taken this one's place."""
        with self._lock:
            self._has_jobs.wait_for(lambda: self._queue)
            job = self._queue.popleft()
            if not job.future.set_running_or_notify_cancel():
                return True
            job.deadline = time.monotonic() + SECONDS_UNTIL_HUNG
            self._running.add(job)
        _current.job = job
        try:
            finish = partial(job.future.set_result, job.work())
        except Exception as error:
            finish = partial(job.future.set_exception, error)
        _current.job = None
        with self._lock:
            if job.is_given_up:
                self._num_hung -= 1
                self._rests_until = 0.0
                return False
            self._running.remove(job)
        finish()
        del finish, job  # or an error's traceback would keep them in a cycle
        return True

    def _watch(self) -> None:
        while True:
            time.sleep(SECONDS_UNTIL_HUNG / 20)
            for future in self._give_up(time.monotonic()):
                with suppress(InvalidStateError):  # it was cancelled
                    future.set_exception(DiskHungError())
            with self._lock:
                if not (self._queue or self._running):
                    self._is_watched = False
                    return

    def _give_up(self, now: float) -> list[Future[Any]]:
        with self._lock:
            if not (hung := [job for job in self._running if job.deadline <= now]):
                return []
            for job in hung:
                job.is_given_up = True
                self._running.remove(job)
            self._num_threads -= len(hung)
            self._num_hung += len(hung)
            self._rests_until = now + SECONDS_OF_REST
            failed = [job.future for job in (*hung, *self._queue)]
            self._queue.clear()
        log.warning(
            "WARNING: %s has hung for %g s. Requests are served without it until the disk answers.",
            self._purpose,
            SECONDS_UNTIL_HUNG,
        )
        return failed

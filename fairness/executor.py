"""Divides a pool of threads between parties, for jobs that cannot be paused."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from .shares import Shares
from .turns import Turns

Party = TypeVar("Party")
Result = TypeVar("Result")

NUM_SPARE_THREADS = 8
LEAST_SECONDS = 0.001  # what a job is taken to cost until it ends


class FairExecutor(Generic[Party]):
    """A free thread goes to the party that has had the least time.

    One party may fill all `num_threads`, and a running job cannot give its thread back. So a party
    with nothing running gets a spare thread, and waits for nobody.
    """

    def __init__(self, num_threads: int, name: str = "") -> None:
        self._num_threads = num_threads
        self._threads = ThreadPoolExecutor(num_threads + NUM_SPARE_THREADS, name)
        self._lines: dict[Party, dict[Future[Any], Callable[[], Any]]] = {}
        self._running: Shares[Party] = Shares()
        self._turns: Turns[Party] = Turns()
        self._lock = threading.Lock()

    def submit(self, party: Party, job: Callable[[], Result]) -> Future[Result]:
        """Cancelling the future drops a job that has not started."""
        future: Future[Result] = Future()
        future.add_done_callback(lambda _: self._forget(party, future))
        with self._lock:
            self._lines.setdefault(party, {})[future] = job
            self._start_jobs()
        return future

    def _forget(self, party: Party, future: Future[Any]) -> None:
        with self._lock:
            if future in self._lines.get(party, ()):
                self._take(party, future)

    def _take(self, party: Party, future: Future[Any]) -> Callable[[], Any]:
        job = self._lines[party].pop(future)
        if not self._lines[party]:
            del self._lines[party]
        return job

    def _start_jobs(self) -> None:
        while self._lines and self._running.total < self._num_threads + NUM_SPARE_THREADS:
            waiting = [party for party in self._lines if not self._running[party]]
            if not waiting and self._running.total >= self._num_threads:
                return
            party = self._turns.first(waiting or self._lines)
            future = next(iter(self._lines[party]))
            job = self._take(party, future)
            if future.set_running_or_notify_cancel():
                self._turns.start(party, LEAST_SECONDS)
                self._running.add(party, 1)
                self._threads.submit(self._run, party, job, future)

    def _run(self, party: Party, job: Callable[[], Result], future: Future[Result]) -> None:
        started = time.monotonic()
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
        with self._lock:
            self._turns.charge(party, time.monotonic() - started)
            self._running.add(party, -1)
            self._start_jobs()

import queue
import threading
from functools import partial

import pytest

from stoker.fairness import executor
from stoker.fairness.executor import FairExecutor


class Jobs:
    """Jobs that say when they start, and run until they are let go."""

    def __init__(self, num_threads):
        self.pool, self.started, self.gates = FairExecutor(num_threads), queue.SimpleQueue(), {}

    def submit(self, *names):
        self.gates |= {name: threading.Event() for name in names}
        return [self.pool.submit(name[0], partial(self._run, name)) for name in names]

    def next(self):
        return self.started.get(timeout=60)

    def finish(self):
        for gate in self.gates.values():
            gate.set()

    def _run(self, name):
        self.started.put(name)
        assert self.gates[name].wait(60)
        return name


def test_a_party_waits_neither_for_anothers_backlog_nor_for_its_running_jobs():
    jobs = Jobs(2)
    backlog = jobs.submit(*(f"a{i}" for i in range(30)))
    assert {jobs.next(), jobs.next()} == {"a0", "a1"}
    jobs.submit("b0", "b1")
    assert jobs.next() == "b0"
    jobs.gates["b0"].set()
    assert jobs.next() == "b1"
    assert [future.running() for future in backlog] == [True] * 2 + [False] * 28
    jobs.finish()
    assert backlog[-1].result(60) == "a29"


def test_without_a_spare_thread_the_party_that_has_had_least_is_next(monkeypatch):
    monkeypatch.setattr(executor, "NUM_SPARE_THREADS", 0)
    jobs = Jobs(1)
    jobs.submit("a0", "a1", "b0")
    assert jobs.next() == "a0"
    jobs.finish()
    assert [jobs.next(), jobs.next()] == ["b0", "a1"]


def test_a_cancelled_job_never_starts():
    jobs = Jobs(1)
    assert jobs.submit("a0", "a1", "a2")[1].cancel()
    jobs.finish()
    assert [jobs.next(), jobs.next()] == ["a0", "a2"]


def test_a_job_that_raises_gives_its_thread_back():
    pool = FairExecutor(1)
    with pytest.raises(ZeroDivisionError):
        pool.submit("a", lambda: 1 / 0).result(60)
    assert pool.submit("a", lambda: 7).result(60) == 7

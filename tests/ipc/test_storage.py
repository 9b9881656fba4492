import threading

import pytest

from stoker.ipc import storage
from stoker.ipc.storage import DiskHungError, FileThreads, note_progress, untimed
from tests.support.server import wait_until


@pytest.fixture
def disk(monkeypatch):
    """Set when the disk answers."""
    monkeypatch.setattr(storage, "SECONDS_UNTIL_HUNG", 0.3)
    yield (answers := threading.Event())
    answers.set()


def test_a_hang_fails_its_job_and_all_others_until_the_disk_answers(disk, caplog):
    threads, late = FileThreads(1, "writing"), []

    def write():
        disk.wait()
        note_progress()
        late.append("published")

    for job in [threads.submit(write), threads.submit(int)]:
        assert isinstance(job.exception(20), DiskHungError)
    assert isinstance(threads.submit(int).exception(0), DiskHungError)
    assert "writing has hung" in caplog.text
    disk.set()
    wait_until(lambda: "answers again" in caplog.text)
    assert threads.submit(int, "7").result(20) == 7
    assert not late


def test_a_thread_that_never_returns_is_replaced_but_not_for_ever(disk, monkeypatch):
    monkeypatch.setattr(storage, "SECONDS_OF_REST", 0)
    monkeypatch.setattr(storage, "MAX_HUNG_THREADS", 2)
    threads = FileThreads(1, "writing")
    assert threads.submit(disk.wait).exception(20)
    assert threads.submit(int).result(20) == 0
    assert threads.submit(disk.wait).exception(20)
    assert isinstance(threads.submit(int).exception(0), DiskHungError)


def test_untimed_work_outlasts_a_later_job_that_hangs(disk):
    threads, hashed, has_begun = FileThreads(2, "reading"), threading.Event(), threading.Event()

    def hash_weights():
        with untimed():
            has_begun.set()
            return hashed.wait(20)

    hashing = threads.submit(hash_weights)
    has_begun.wait(20)
    assert threads.submit(disk.wait).exception(20)
    hashed.set()
    assert hashing.result(20)

"""A cache folder that is deleted, read-only or hung, and what a deleted pin leaves in it."""

import errno
import shutil
import stat
from concurrent.futures import Future

import pytest

from stoker.engine.cache.keys import pack
from stoker.engine.cache.pins.maintenance import SECONDS_BETWEEN_CHECKS
from stoker.engine.cache.tiers.disk import folder
from stoker.ipc.calls import ExportPin, KeepRecords, SaveCache, Unpin
from stoker.ipc.errors import StartupError
from stoker.ipc.storage import DiskHungError
from tests.support.harness import Harness, text

SECRET = text(100, 0)


@pytest.fixture
def start(tmp_path):
    return lambda **options: Harness(**{"folder": tmp_path, "num_pages": 20} | options)


def files(path):
    return [each for each in path.rglob("*") if each.is_file()]


def holds(path, *texts):
    return any(pack(tokens) in each.read_bytes() for each in files(path) for tokens in texts)


def hung(*_):
    future = Future()
    future.set_exception(DiskHungError())
    return future


def pass_time(harness):
    harness.now += SECONDS_BETWEEN_CHECKS
    assert harness.engine.next_due <= harness.now
    harness.step()
    harness.finish()


@pytest.mark.parametrize("noticed_by", ["a listing", "itself"])
def test_pins_are_written_again_after_the_folder_is_deleted(start, tmp_path, noticed_by):
    harness = start()
    harness.pin("rules", SECRET)
    harness.finish()
    shutil.rmtree(tmp_path)
    if noticed_by == "a listing":
        assert not harness.pins()["rules"].on_disk
        harness.finish()
    else:
        pass_time(harness)
    assert start().pins()["rules"].on_disk


@pytest.mark.parametrize("end", ["deleted", "expired", "replaced"])
@pytest.mark.parametrize("was_evicted", [False, True])
def test_a_pin_that_ends_leaves_no_text_in_the_folder(start, tmp_path, end, was_evicted):
    harness = start()
    harness.pin("secret", SECRET, ttl=5)
    harness.ask(SECRET + text(60, 1))
    if was_evicted:
        harness.ask(text(200, 2))
    if end == "deleted":
        harness.call(Unpin, name="secret")
    elif end == "replaced":
        harness.pin("secret", text(20, 3))
    else:
        pass_time(harness)
    assert not holds(tmp_path, SECRET[:20], SECRET[-20:])
    harness.shut_down()
    assert not holds(tmp_path, SECRET[:20], SECRET[-20:])
    assert len(list(tmp_path.rglob("*.json"))) == (end == "replaced")


def test_a_shorter_pin_keeps_only_its_own_text_on_disk(start, tmp_path):
    harness = start()
    harness.pin("long", SECRET)
    harness.pin("short", SECRET[:70])
    harness.call(Unpin, name="long")
    harness.shut_down()
    assert not holds(tmp_path, SECRET[80:])
    assert start().pins()["short"].on_disk


def test_a_deleted_pins_text_is_cached_like_any_other_once_it_is_sent_again(start):
    harness = start()
    harness.pin("rules", SECRET)
    harness.call(Unpin, name="rules")
    assert harness.ask([*SECRET, 1]).num_cached_tokens == 100
    harness.shut_down()
    assert start().ask([*SECRET, 1]).num_cached_tokens == 100


def test_every_file_is_private(start, tmp_path):
    harness = start()
    harness.pin("rules", SECRET)
    harness.call(ExportPin, name="rules", path=str(tmp_path / "export"))
    folder.lock(tmp_path, 0).close()
    assert {stat.S_IMODE(path.stat().st_mode) for path in files(tmp_path)} == {0o600}


def test_a_hung_disk_holds_up_nothing_and_is_caught_up_with(start, tmp_path, monkeypatch):
    harness = start()
    harness.pin("secret", SECRET)
    harness.ask(text(150, 1))
    harness.shut_down()
    harness = start()
    harness.finish()
    with monkeypatch.context() as patch:
        patch.setattr(harness.writer, "submit", hung)
        patch.setattr(harness.readers, "submit", hung)
        assert harness.ask(text(150, 1)).num_cached_tokens == 0
        assert not harness.pin("new", text(40, 2)).pin.on_disk
        assert "does not answer" in harness.call(Unpin, name="secret").message
        assert list(harness.pins()) == ["new"]
        assert harness.call(SaveCache).reason == "failed"
    harness.check_replies()
    pass_time(harness)
    assert not holds(tmp_path, SECRET[:20])
    assert {name: pin.on_disk for name, pin in start().pins().items()} == {"new": True}


def test_only_a_restarted_scheduler_accepts_a_read_only_folder(tmp_path, monkeypatch, caplog):
    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    folder.lock(tmp_path, 0).close()
    monkeypatch.setattr(folder, "private", read_only)
    with pytest.raises(StartupError, match="Read-only"):
        folder.lock(tmp_path, 0)
    with folder.lock_again(tmp_path, 0):
        assert folder.lock_again(tmp_path, 0) is None, "it is locked all the same"
    assert folder.lock_again(tmp_path, 1) is None
    assert "goes on without a cache on disk" in caplog.text


def test_a_pin_that_is_deleted_while_replica_0_is_down_for_good_stays_deleted(start):
    first = start()
    first.pin("secret", SECRET)
    first.pin("renewed", text(20, 1))
    second = start(replica=1)
    second.call(Unpin, name="secret")
    second.call(Unpin, name="renewed")
    second.pin("renewed", text(20, 1))
    second.call(KeepRecords)
    assert list(start().pins()) == ["renewed"]

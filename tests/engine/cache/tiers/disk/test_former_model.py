"""The files in version-1/, if the release that wrote them misread the model that now runs."""

import errno
import shutil
from dataclasses import replace

import pytest

from stoker.engine.cache.tiers.disk import folder
from stoker.ipc.calls import SetTenants, Unpin, digest
from tests.engine.cache.tiers.disk.test_formats import EXPORT, TOKENS, VERSION_1
from tests.support.fake_model import kv_identity
from tests.support.harness import Harness


def corrected(former=None):
    return replace(kv_identity("corrected"), identify_former=(former or kv_identity()).identify)


@pytest.fixture
def start(tmp_path):
    shutil.copytree(VERSION_1 / "cache", tmp_path, dirs_exist_ok=True)
    return lambda identity: Harness(folder=tmp_path, identity=identity, block_tokens=256)


def test_its_pins_keep_their_names_and_tokens_and_are_computed_again(start, caplog):
    first = start(corrected())
    first.call(SetTenants, tenants={digest("tenant"): "id"})
    first.finish()
    pin = first.pins("tenant")["règles"]
    assert (pin.num_tokens, pin.on_disk, pin.created_at, pin.expires_at) == (260, True, 10, 70)
    assert first.runner.num_chunk_tokens == 260
    second = start(corrected())
    assert second.ask([*TOKENS, 1], cache={"namespace": "tenant"}).num_cached_tokens == 260
    assert second.runner.num_chunk_tokens <= 2
    second.check_replies()
    assert caplog.text.count("its pins are computed again") == 1


def test_a_pin_that_is_then_deleted_stays_so_but_the_former_model_keeps_it(start):
    first = start(corrected())
    first.call(Unpin, namespace="tenant", name="règles")
    first.finish()
    assert not start(corrected()).pins("tenant")
    assert start(kv_identity()).pins("tenant")["règles"].on_disk


def test_pins_that_cannot_be_copied_are_served_and_copied_at_the_next_start(start, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(folder, "_replacing", full)
        assert start(corrected()).pins("tenant")
    assert start(corrected()).pins("tenant")


def test_every_replica_has_the_pins_whichever_starts_first(start, tmp_path):
    found = [folder.CacheFolder(tmp_path, corrected(), n, 3).read_records() for n in (1, 0, 2)]
    assert [[record.tokens for record in records] for records in found] == [[TOKENS]] * 3


def test_of_its_export_only_the_tokens_are_imported():
    harness = Harness(identity=corrected())
    assert harness.pin("rules", str(EXPORT)).num_cached_tokens == 0
    assert harness.ask([*TOKENS, 1]).num_cached_tokens == 260
    harness.check_replies()


def test_nothing_is_taken_from_any_other_model(start):
    harness = start(corrected(kv_identity("other")))
    assert not harness.pins("tenant")
    assert "this model's has 'corrected'" in harness.pin("rules", str(EXPORT)).message

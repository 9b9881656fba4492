"""In which step a save reads a page that a running sequence has a part in."""

import pytest

from stoker.engine.cache.pieces import Piece
from stoker.engine.cache.saver import DroppedError, Saver
from stoker.engine.cache.tier import Spill
from stoker.engine.step import PageUpdate, StepPlan
from stoker.engine.tasks import TaskLoop
from tests.support.fake_model import kv_identity
from tests.support.harness import Threads


@pytest.fixture
def saver():
    return Saver(16, kv_identity().sizes, TaskLoop(lambda: None))


def save(saver, pages):
    spill = Spill("", bytes(4 * 20), pages, 0, "", None)
    return saver.save(spill, Piece("all", 0, 20), Threads(), print)


def saved(saver, *written):
    saver.plan(plan := StepPlan(page_updates=[PageUpdate(0, 0, list(written))]))
    return plan.page_saves


def test_it_waits_a_step_for_a_last_page_that_is_only_just_being_filled(saver):
    save(saver, [1, 2])
    assert [saved(saver, 2), saved(saver, 2)] == [[], [1, 2]]


def test_it_is_dropped_if_another_of_its_pages_cannot_wait_for_that(saver):
    saving = save(saver, [1, 2])
    saver.note_eviction(1)
    assert not saved(saver, 1, 2)
    assert isinstance(saving.exception(), DroppedError)


def test_a_page_that_changes_hands_is_read_for_each_save_in_its_own_step(saver):
    save(saver, [1, 2])
    saver.note_eviction(2)
    save(saver, [3, 2])
    assert [saved(saver, 2), saved(saver)] == [[1, 2], [3, 2]]

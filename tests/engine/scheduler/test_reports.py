"""What the scheduler tells of its progress."""

import time

from stoker.ipc.calls import Pin, Unpin
from stoker.ipc.sequences import StepOutput
from tests.engine.test_engine import request, serve
from tests.support.fake_model import FakeRunner
from tests.support.harness import Harness, text


def last_status(batches):
    sent = serve(FakeRunner(), batches)
    return [out.status for out in sent if isinstance(out, StepOutput) and out.status][-1]


def test_a_long_prompt_reports_its_launch_and_its_progress():
    harness = Harness(max_prefill_length=40)
    harness.pin("start", text(30, 0))
    assert not harness.outputs
    before = time.monotonic()
    harness.ask(text(130, 0))
    (started,) = [entry for output in harness.outputs for entry in output.started]
    assert (started.id, started.num_cached_tokens) == (0, 30)
    assert before <= started.time <= time.monotonic()
    assert [entry for output in harness.outputs for entry in output.progress] == [(0, 70), (0, 110)]


def test_a_preempted_sequence_is_launched_once_and_counted():
    harness = Harness(page_size=4, num_pages=24)
    for seed in range(4):
        harness.submit(text(8, seed), 70)
    num_admissions = sum(len(plan.admissions) for plan in harness.finish())
    assert [entry.id for output in harness.outputs for entry in output.started] == [0, 1, 2, 3]
    assert harness.engine.status().num_preemptions == num_admissions - 4 > 0


def test_the_status_tells_running_from_waiting():
    harness = Harness(num_slots=2)
    for seed in range(5):
        harness.submit(text(20, seed), 10)
    harness.step(2)
    status = harness.engine.status()
    assert (status.num_running, status.num_waiting, status.running_tokens) == (2, 3, 64)


def test_the_last_status_sent_is_current():
    finished = last_status([[request(0, 5)]])
    assert (finished.num_running, finished.running_tokens, finished.cached_tokens) == (0, 0, 32)
    assert finished.free_tokens == 512 * 16 - 32
    pin = Pin(id=0, name="a", source=text(40, 0))
    assert last_status([[pin]]).pinned_tokens == 48
    unpinned = last_status([[pin], *[[]] * 5, [Unpin(id=1, name="a")]])
    assert (unpinned.pinned_tokens, unpinned.cached_tokens) == (0, 48)

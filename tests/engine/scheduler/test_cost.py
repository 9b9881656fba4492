import random
from types import SimpleNamespace

import pytest

from stoker.engine.scheduler.cost import CostModel, measure
from stoker.engine.step import Chunk, StepPlan
from tests.support.fake_model import FAST_CPU, GPU, SLOW_CPU

devices = pytest.mark.parametrize("device", [SLOW_CPU, FAST_CPU, GPU], ids=["slow", "fast", "gpu"])


def plan(rows=0, count=0, start=0):
    chunks = [Chunk(rows, start, [0] * count, True)] if count else []
    return StepPlan(decode_slots=list(range(rows)), decode_positions=[300] * rows, chunks=chunks)


def teach(model, device, plans):
    rng = random.Random(0)
    for step in plans:
        model.observe(measure(step), device.seconds(step) * rng.lognormvariate(0, 0.15))
    return model


def trained(device):
    plans = [plan(4), plan(4, 100), plan(0, 2000), plan(16), plan(0, 500, 20_000)]
    return teach(CostModel(), device, plans * 10)


def ratio(model, device, step):
    return model.seconds(measure(step)) / device.seconds(step)


@devices
def test_noisy_samples_give_estimates_for_steps_never_seen(device):
    model = trained(device)
    for step in (plan(1), plan(8, 300), plan(0, 1000, 4000), plan(2, 200, 40_000)):
        assert 0.7 < ratio(model, device, step) < 1.4


@devices
def test_decoding_and_tiny_chunks_do_not_make_long_chunks_look_cheap(device):
    model = teach(trained(device), device, [plan(1), plan(4), plan(4, 1), plan(1, 6)] * 1000)
    assert 0.7 < ratio(model, device, plan(0, 2000)) < 1.5


def test_one_stalled_step_barely_moves_the_estimate():
    model = trained(SLOW_CPU)
    model.observe(measure(plan(4, 100)), 60.0)
    assert ratio(model, SLOW_CPU, plan(4, 100)) < 1.3


def test_the_estimate_follows_a_device_that_slows_down():
    model = teach(trained(FAST_CPU), SLOW_CPU, [plan(4, 100)] * 15)
    assert 0.8 < ratio(model, SLOW_CPU, plan(4, 100)) < 1.25


@pytest.mark.parametrize("extra", [0.3e-3, 6e-3])
def test_a_gpu_learns_what_any_step_with_drafts_takes_more(extra):
    def seconds(step):
        return 5e-3 + 10e-6 * step.num_decode_rows + extra * bool(step.drafts)

    plans = [plan(1), plan(1), plan(1), plan(4)]
    plans[1].drafts, plans[2].drafts = {0: [0]}, {0: [0] * 15}
    device = SimpleNamespace(seconds=seconds)
    model = teach(CostModel(is_on_gpu=True), device, plans * 50)
    assert all(0.85 < ratio(model, device, step) < 1.15 for step in plans)

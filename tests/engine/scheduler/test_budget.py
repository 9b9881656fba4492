"""The size of steps, in the time that a simulated device says they take."""

import pytest

from tests.support.fake_model import FAST_CPU, GPU, SLOW_CPU, Device, TimedRunner
from tests.support.harness import Harness, text

cpus = pytest.mark.parametrize("device", [SLOW_CPU, FAST_CPU], ids=["slow", "fast"])


def server(device, **info):
    return Harness(TimedRunner, device, num_pages=20_000, num_slots=256, **info)


def chunk_tokens(plans):
    return [sum(len(chunk.tokens) for chunk in plan.chunks) for plan in plans if plan.chunks]


@cpus
def test_streams_keep_flowing_during_a_long_prefill(device):
    harness = server(device)
    for seed in range(4):
        harness.submit(text(16, seed), 2000)
    harness.step(50)
    long = harness.submit(text(8000, 9))
    seconds = [device.seconds(plan) for plan in harness.step_until(lambda: long.tokens)]
    assert max(seconds) < 0.25
    assert sum(seconds) / len(seconds) > 0.15


@cpus
def test_with_nothing_decoding_steps_take_about_a_second(device):
    harness = server(device)
    harness.submit(text(8000, 0), 1)
    seconds = [device.seconds(plan) for plan in harness.finish()]
    assert max(seconds) < 1.5
    assert min(seconds[2:-1]) > 0.75


def test_prefill_gets_a_real_share_when_decoding_alone_is_too_slow():
    harness = server(SLOW_CPU)
    streams = [harness.submit(text(8, seed), 2000) for seed in range(100)]
    harness.step_until(lambda: all(len(stream.tokens) > 5 for stream in streams))
    long = harness.submit(text(1000, 200))
    assert len(harness.step_until(lambda: long.tokens)) < 15


def test_prefill_advances_when_even_one_token_is_too_slow():
    harness = server(Device(step=2.0, token=2.0, context=0.0))
    assert harness.ask(text(700, 0)).reason == "length"


@pytest.mark.parametrize(("first_step_seconds", "num_steps_to_learn"), [(None, 4), (30.0, 12)])
def test_on_a_gpu_only_max_prefill_length_binds(first_step_seconds, num_steps_to_learn):
    harness = server(GPU, max_prefill_length=8192)
    for seed in range(256):
        harness.submit([1000 + seed, *text(100 + 3 * seed, seed)], 100)
    if first_step_seconds:
        harness.runner.device = Device(first_step_seconds, 0.0, 0.0)
        harness.step()
        harness.runner.device = GPU
    assert min(chunk_tokens(harness.finish())[num_steps_to_learn:-1]) > 8192 - 8


def test_a_wave_of_clients_takes_no_extra_step():
    harness = server(FAST_CPU, page_size=32)
    harness.ask(text(2048, 49), 8)
    for client in range(16):
        harness.submit(text(64, client), 96)
    assert len(harness.finish()) == 96
    for client in range(16):
        harness.submit(text(2048, 49) + text(16, client + 20), 64)
    plans = harness.finish()
    assert (len(plans), chunk_tokens(plans)) == (64, [256])


def test_a_token_in_common_by_chance_is_not_worth_a_step():
    harness = server(GPU)
    for client in range(4):
        harness.submit([7, *text(20, client)], 1)
    assert len(harness.finish()) == 1


@cpus
def test_a_short_prompt_does_not_wait_for_a_long_one(device):
    harness = server(device)
    harness.submit(text(8000, 0))
    harness.step(4)
    short = harness.submit(text(20, 1))
    own_step, _ = harness.step_until(lambda: short.tokens)
    assert device.seconds(own_step) < 0.25


def test_steps_that_fetch_weights_from_the_host_do_not_shrink_below_what_pays_for_that():
    harness = server(
        Device(step=2.0, token=1e-4, context=0.0), max_prefill_length=4096, min_prefill_length=3000
    )
    harness.submit(text(10_000, 0), 1)
    assert min(chunk_tokens(harness.finish())[:-1]) >= 3000

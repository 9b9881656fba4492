"""The scheduler goes on after the back end has run out of memory, on the fake GPU."""

from itertools import count
from pkgutil import resolve_name

import pytest
import torch

from tests.support.harness import Harness, text


@pytest.mark.slow
@pytest.mark.parametrize(
    "stage", ["forward.Forward.prepare", "sampler.DeviceSampler.draw", "drawn._score"]
)
def test_a_step_that_fails_half_way_changes_no_reply(load, rank_setup, monkeypatch, stage):
    def tokens():
        harness = Harness(runner)
        for seed in range(2):
            harness.submit(text(9, seed), 5, temperature=0, frequency_penalty=1.0)
        harness.finish()
        return [each.tokens for each in harness.replies], harness.engine.admission.num_preemptions

    def fail_once(*arguments, **options):
        value = real(*arguments, **options)
        if next(calls) == (0 if stage.endswith(".draw") else 2):
            raise torch.OutOfMemoryError
        return value

    runner = load(rank_setup())
    expected, _ = tokens()
    name = f"stoker.engine.backends.cuda.{stage}"
    calls, real = count(), resolve_name(name)
    monkeypatch.setattr(name, fail_once)
    assert tokens() == (expected, 2)

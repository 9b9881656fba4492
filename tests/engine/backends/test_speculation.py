"""Drafts change how many steps a reply takes, and nothing else."""

import pytest
from msgspec.structs import replace

from stoker.engine.scheduler import cost
from stoker.ipc.sampling import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import generate, load

# Biases that leave a random model few tokens to choose from, so that it repeats itself.
FEW = Sampling(logit_bias={5: 40, 6: 37.5, 7: 36}, logprobs=2)
REQUESTS = [
    ([5] * 20 + [index], 70, replace(FEW, seed=index, **options))
    for index, options in enumerate(
        [
            {},
            {"temperature": 0, "frequency_penalty": 0.1},
            {"repetition_penalty": 1.2, "frequency_penalty": 0.2, "penalty_window": 9},
            {"min_tokens": 40, "stop_token_ids": frozenset([5]), "logprobs": None},
        ]
    )
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def cheap_rows(monkeypatch):
    """Whatever this machine's timings are."""
    monkeypatch.setattr(cost.CostModel, "seconds", lambda self, work: 0.01 + 1e-5 * work.decode_row)


@pytest.mark.parametrize("num_tokens", [8192, 256])  # the second preempts
def test_the_cpu_back_end_answers_the_same_to_the_last_bit(folder, num_tokens):
    plain = generate(load(folder, speculation="none"), REQUESTS)
    replies = generate(load(folder, num_tokens=num_tokens), REQUESTS)
    assert replies == plain
    assert not any(reply.num_drafted for reply in plain)
    accepted = [len(reply.tokens) - reply.num_steps for reply in replies]
    assert all(accepted)
    assert sum(reply.num_drafted for reply in replies) > sum(accepted)


def test_the_reference_back_end_draws_the_same_tokens(folder):
    plain = generate(load(folder, "reference", speculation="none"), REQUESTS[:2])
    replies = generate(load(folder, "reference"), REQUESTS[:2])
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in plain]
    assert all(reply.num_steps < len(reply.tokens) for reply in replies)

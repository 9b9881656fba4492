import numpy as np
import pytest

from stoker.engine.backends.cpu._native import Program
from stoker.engine.backends.cpu.sampler import NativeSampler
from stoker.engine.backends.reference.sampler import ReferenceSampler
from stoker.engine.sampling.state import SamplingState
from stoker.engine.step import NO_TOKEN, Admission
from stoker.ipc.sampling import Sampling

OPTIONS = [
    {},
    {"temperature": 0},
    {"temperature": 1e-40},
    {"temperature": 2},
    {"top_k": 1},
    {"top_k": 40},
    {"top_k": 900},
    {"top_k": 10**12},
    {"top_p": 0},
    {"top_p": 0.5},
    {"top_p": 0.97, "temperature": 1.5},
    {"min_p": 0.1},
    {"min_p": 1},
    {"top_k": 30, "top_p": 0.7, "min_p": 0.02, "temperature": 0.7},
]


@pytest.fixture
def sampler(instruction_set):
    return NativeSampler(Program(instruction_set, 2, False))


def state(**options):
    return SamplingState(Admission(0, Sampling(**options), [0], 1))


def random_logits(rows, size=1003):
    return np.random.default_rng(0).normal(0, 2.5, (rows, size)).astype(np.float32)


def test_every_option_draws_the_references_token(sampler):
    states = [state(seed=2**63 + n, choice=n % 3, **o) for o in OPTIONS for n in range(40)]
    logits, positions = random_logits(len(states)), list(range(len(states)))
    logits[:, ::7] = -np.inf
    expected = ReferenceSampler().draw(logits, states, positions)
    assert sampler.draw(logits, states, positions) == expected


@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
def test_draws_follow_the_distribution(sampler, varied):
    count, chances = 8000, np.array([0.4, 0.25, 0.2, 0.1, 0.04, 0.01])
    logits = np.tile(np.log(chances).astype(np.float32), (count, 1))
    if varied == "position":
        tokens = sampler.draw(logits, [state()] * count, list(range(count)))
    else:
        tokens = sampler.draw(logits, [state(**{varied: n}) for n in range(count)], [5] * count)
    chi_square = ((np.bincount(tokens) - count * chances) ** 2 / (count * chances)).sum()
    assert chi_square < 20.5  # one fair sampler in a thousand exceeds it


def test_logits_that_are_not_finite_give_no_token(sampler):
    logits = random_logits(4)
    logits[0, 500], logits[1, -1], logits[2] = np.nan, np.inf, -np.inf
    tokens = sampler.draw(logits, [state()] * 4, [0] * 4)
    assert [token == NO_TOKEN for token in tokens] == [True, True, True, False]


def test_scores_match_the_reference(sampler):
    logits, tokens, top = random_logits(4), [0, 17, 1002, 5], [0, 1, 20, 2000]
    logits[2, 40:50] = 9  # ties go to the lower id
    expected = ReferenceSampler().score(logits, tokens, top)
    for ours, theirs in zip(sampler.score(logits, tokens, top), expected, strict=True):
        assert ours.top_tokens == theirs.top_tokens
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)
        assert ours.top_logprobs == pytest.approx(theirs.top_logprobs, abs=1e-5)

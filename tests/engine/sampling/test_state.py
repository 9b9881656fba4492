import numpy as np

from stoker.engine.sampling.state import SamplingState
from stoker.engine.step import Admission
from stoker.ipc.sampling import Sampling


def adjusted(prompt, output, **options):
    """Checks on the way that a preempted sequence is treated as one that ran on."""
    sampling = Sampling(**options)
    running = SamplingState(Admission(0, sampling, prompt, len(prompt)))
    for token in output:
        running.append(token)
    resumed = SamplingState(Admission(0, sampling, prompt + output, len(prompt)))
    logits = np.array([[4, -4, 4, 4]] * 2, np.float32)
    running.adjust(logits[0])
    resumed.adjust(logits[1])
    assert logits[0].tolist() == logits[1].tolist()
    return logits[0].tolist()


def test_the_repetition_penalty_covers_prompt_and_output():
    assert adjusted([0, 1], [2, 2], repetition_penalty=2) == [2, -8, 2, 4]


def test_an_extreme_repetition_penalty_stays_finite():
    for penalty in (5e-324, 1e308):
        assert np.isfinite(adjusted([0, 1], [], repetition_penalty=penalty)).all()


def test_presence_and_frequency_cover_only_the_output():
    assert adjusted([0], [2, 3, 3], presence_penalty=1, frequency_penalty=0.5) == [4, -4, 2.5, 2]


def test_bias_is_added():
    assert adjusted([0], [], logit_bias={1: 10, 3: -1}) == [4, 6, 4, 3]


def test_stop_tokens_are_barred_until_min_tokens():
    options = {"stop_token_ids": frozenset({3}), "min_tokens": 2}
    assert adjusted([0, 0], [1], **options)[3] == -np.inf
    assert adjusted([0, 0], [1, 1], **options)[3] == 4


def test_a_window_counts_the_last_tokens_of_prompt_and_output():
    options = {"repetition_penalty": 2, "presence_penalty": 1, "frequency_penalty": 0.5}
    assert adjusted([0, 1], [2, 2], penalty_window=3, **options) == [4, -9.5, 0, 4]
    assert adjusted([0, 2], [2, 1, 3], penalty_window=3, **options) == [4, -9.5, 0.5, 0.5]
    assert adjusted([0], [2], penalty_window=9, **options) == [0.5, -4, 0.5, 4]

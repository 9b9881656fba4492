"""Sampling written for clarity: it sorts the vocabulary, row by row, in float64."""

from collections.abc import Sequence

import numpy as np

from ....ipc.sampling import Logprobs
from ...sampling.noise import exponential_noise
from ...sampling.state import Logits, SamplingState
from ...step import NO_TOKEN


class ReferenceSampler:
    def draw(
        self, logits: Logits, states: Sequence[SamplingState], positions: Sequence[int]
    ) -> list[int]:
        return [_draw(*row) for row in zip(logits, states, positions, strict=True)]

    def score(self, logits: Logits, tokens: Sequence[int], top: Sequence[int]) -> list[Logprobs]:
        return [_score(*row) for row in zip(logits, tokens, top, strict=True)]


@np.errstate(over="ignore")  # a tiny temperature sends all but the best to minus infinity
def _draw(logits: Logits, state: SamplingState, position: int) -> int:
    sampling = state.sampling
    if not np.isfinite(logits.max()):
        return NO_TOKEN
    if sampling.temperature == 0:
        return int(logits.argmax())
    weights = np.exp((logits.astype(np.float64) - logits.max()) / sampling.temperature)
    # Each filter is a threshold, so tokens that tie at its edge all stay.
    if 0 < sampling.top_k < len(logits):
        weights[logits < np.sort(logits)[-sampling.top_k]] = 0
    if sampling.top_p < 1:
        ranked = np.sort(weights)[::-1]
        mass = ranked.cumsum()
        weights[weights < ranked[mass.searchsorted(sampling.top_p * mass[-1])]] = 0
    weights[weights < sampling.min_p] = 0
    return int((weights / exponential_noise(state.key, position, len(logits))).argmax())


@np.errstate(invalid="ignore")
def _score(logits: Logits, token: int, top: int) -> Logprobs:
    logprobs = logits.astype(np.float64) - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    likeliest = np.argsort(-logits, kind="stable")[:top] if top else np.zeros(0, np.int64)
    return Logprobs(float(logprobs[token]), likeliest.tolist(), logprobs[likeliest].tolist())

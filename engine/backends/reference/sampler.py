"""Sampling written for clarity: it sorts the vocabulary, row by row, in float64."""

from collections.abc import Sequence

from torch import Tensor

from ....ipc.sampling import Logprobs
from ...sampling.noise import waiting_times
from ...sampling.state import SamplingState
from ...step import NO_TOKEN


class ReferenceSampler:
    def draw(
        self, logits: Tensor, states: Sequence[SamplingState], positions: Sequence[int]
    ) -> list[int]:
        return [_draw(*row) for row in zip(logits, states, positions, strict=True)]

    def score(self, logits: Tensor, tokens: Sequence[int], top: Sequence[int]) -> list[Logprobs]:
        scores = []
        for row, token, count in zip(logits.log_softmax(-1), tokens, top, strict=True):
            values, likeliest = row.topk(min(count, len(row)))
            scores.append(Logprobs(float(row[token]), likeliest.tolist(), values.tolist()))
        return scores


def _draw(logits: Tensor, state: SamplingState, position: int) -> int:
    sampling = state.sampling
    if not logits.max().isfinite():
        return NO_TOKEN
    if sampling.temperature == 0:
        return int(logits.argmax())
    logits, tokens = logits.double().sort(descending=True, stable=True)
    weights = ((logits - logits[0]) / sampling.temperature).exp()
    # Each filter is a threshold, so tokens that tie at its edge all stay.
    if 0 < sampling.top_k < len(logits):
        weights[logits < logits[sampling.top_k - 1]] = 0
    if sampling.top_p < 1:
        mass = weights.cumsum(0)
        last = int((mass < sampling.top_p * mass[-1]).sum())
        weights[weights < weights[last]] = 0
    weights[weights < sampling.min_p] = 0
    return int(tokens[(weights / waiting_times(state.key, position, tokens)).argmax()])

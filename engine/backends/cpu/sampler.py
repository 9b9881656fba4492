"""Sampling by the native kernels."""

from collections.abc import Sequence

from ....ipc.sampling import Logprobs
from ...sampling.state import Logits, SamplingState
from ._native import Program


class NativeSampler:
    def __init__(self, program: Program) -> None:
        self._program = program

    def draw(
        self, logits: Logits, states: Sequence[SamplingState], positions: Sequence[int]
    ) -> list[int]:
        draws = []
        for state, position in zip(states, positions, strict=True):
            s = state.sampling
            top_k = min(s.top_k, logits.shape[1])
            draws.append((s.temperature, top_k, s.top_p, s.min_p, state.key, position))
        return self._program.draw(logits, draws)

    def score(self, logits: Logits, tokens: Sequence[int], top: Sequence[int]) -> list[Logprobs]:
        return [Logprobs(*fields) for fields in self._program.score(logits, tokens, top)]

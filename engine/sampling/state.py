"""What a sequence's own history does to its logits."""

from collections import Counter, deque

import numpy as np
from numpy.typing import NDArray

from ..step import Admission
from .noise import sequence_key

Logits = NDArray[np.float32]

LARGEST_LOGIT = 1e30  # an extreme repetition penalty must not overflow into "not finite"


class SamplingState:
    def __init__(self, admission: Admission) -> None:
        self.sampling = sampling = admission.sampling
        self.key = sequence_key(sampling)
        self.last_token = admission.tokens[-1]
        output = admission.tokens[admission.num_prompt_tokens :]
        self._num_output = len(output)
        size = sampling.penalty_window
        self._window = deque(admission.tokens[-size:], size) if size else None
        self._counts = Counter(self._window or output)  # for presence and frequency
        self._seen = (
            set(self._window or admission.tokens) if sampling.repetition_penalty != 1 else None
        )

    def append(self, token: int) -> None:
        self.last_token = token
        self._num_output += 1
        if (window := self._window) is not None:
            if len(window) == window.maxlen:
                self._forget(window[0])
            window.append(token)
        self._counts[token] += 1
        if self._seen is not None:
            self._seen.add(token)

    @np.errstate(over="ignore")
    def adjust(self, logits: Logits) -> None:
        """Apply the penalties, the bias and `min_tokens` to one row, in place."""
        sampling, counts = self.sampling, self._counts
        if self._seen is not None:
            seen = np.fromiter(self._seen, np.int64)
            values, penalty = logits[seen].astype(np.float64), sampling.repetition_penalty
            values = np.where(values > 0, values / penalty, values * penalty)
            logits[seen] = values.clip(-LARGEST_LOGIT, LARGEST_LOGIT)
        if counts and (sampling.presence_penalty or sampling.frequency_penalty):
            times = np.fromiter(counts.values(), np.float32)
            logits[list(counts)] -= sampling.presence_penalty + sampling.frequency_penalty * times
        if bias := sampling.logit_bias:
            logits[list(bias)] += np.fromiter(bias.values(), np.float32)
        if self._num_output < sampling.min_tokens:
            logits[list(sampling.stop_token_ids)] = -np.inf

    def _forget(self, token: int) -> None:
        self._counts[token] -= 1
        if not self._counts[token]:
            del self._counts[token]
            if self._seen is not None:
                self._seen.remove(token)

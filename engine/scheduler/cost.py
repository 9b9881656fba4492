"""How long a step takes on this device, learnt from the steps so far."""

from math import exp, log, sqrt
from typing import NamedTuple

from ..step import StepPlan


class Terms(NamedTuple):
    """The parts of a step's cost: either how much there is of each, or its price in seconds."""

    step: float
    decode_row: float
    decode_context: float  # one decode row attending to one token
    chunk_token: float
    chunk_context: float  # one chunk token attending to one token


# A small model on a slow CPU: a wrong guess on a faster device costs only a few short steps.
_FIRST_GUESS = Terms(30e-3, 2e-3, 2e-6, 3e-3, 1e-6)
_MAX_FIRST_SLOWDOWN = 4.0  # a first step may be slow for reasons that do not last

# Variances, all of logarithms.
_FIRST_DOUBT = 1.0
_NOISE = 0.15**2  # of one step's time
_DRIFT = 0.1**2  # of a price, over one step that is spent on it

_MAX_SURPRISE = 2.0  # standard deviations


def measure(plan: StepPlan) -> Terms:
    sizes = [(chunk.start, len(chunk.tokens)) for chunk in plan.chunks]
    return Terms(
        step=1,
        decode_row=len(plan.decode_slots),
        decode_context=sum(plan.decode_positions),
        chunk_token=sum(count for _, count in sizes),
        chunk_context=sum(count * (start + count / 2) for start, count in sizes),
    )


class CostModel:
    """A Kalman filter for each price, on its logarithm.

    An error is blamed on the terms by their share of the estimate and by how much each is in doubt.
    So prices stay positive, samples that are all alike cannot pull them apart, and hours of
    decoding leave the price of a chunk as it was.
    """

    def __init__(self) -> None:
        self._prices = _FIRST_GUESS
        self._doubts = [_FIRST_DOUBT] * len(_FIRST_GUESS)
        self._has_sample = False

    def seconds(self, work: Terms) -> float:
        return sum(price * amount for price, amount in zip(self._prices, work, strict=True))

    def chunk_seconds(self, start: int, count: int) -> float:
        prices = self._prices
        return count * (prices.chunk_token + prices.chunk_context * (start + count / 2))

    def chunk_length(self, start: int, seconds: float) -> int:
        """The inverse of `chunk_seconds`."""
        if seconds <= 0:
            return 0
        prices = self._prices
        first = prices.chunk_token + prices.chunk_context * start
        return int(2 * seconds / (first + sqrt(first**2 + 2 * prices.chunk_context * seconds)))

    def observe(self, work: Terms, seconds: float) -> None:
        if seconds <= 0:
            return
        estimate = self.seconds(work)
        if not self._has_sample:  # it tells the speed of the device more than any one price
            self._has_sample = True
            scale = min(seconds / estimate, _MAX_FIRST_SLOWDOWN)
            self._prices = Terms(*(price * scale for price in self._prices))
            return

        shares = [p * amount / estimate for p, amount in zip(self._prices, work, strict=True)]
        variance = _NOISE + sum(d * s**2 for d, s in zip(self._doubts, shares, strict=True))
        # Only slowness is capped: a stall can make a step take any time, but nothing speeds one up.
        error = min(log(seconds / estimate), _MAX_SURPRISE * sqrt(variance))
        prices = list(self._prices)
        for term, share in enumerate(shares):
            doubt = self._doubts[term]
            gain = doubt * share / variance
            prices[term] *= exp(min(gain, 1.0) * error)
            self._doubts[term] = min(doubt * (1 - gain * share) + _DRIFT * share, _FIRST_DOUBT)
        self._prices = Terms(*prices)

"""Sampling noise as a function of (seed, choice, position, token), with no generator state.

Each token draws an exponential waiting time, and the token with the greatest probability / time
wins. That is an exact sample, and it does not depend on the batch or on what was drawn before.
The CPU and GPU kernels compute the same hash.
"""

import numpy as np
from numpy.typing import NDArray

from ...ipc.sampling import Sampling

_MASK64 = 2**64 - 1


def sequence_key(sampling: Sampling) -> int:
    """64 bits that stand for the seed and the choice."""
    return _mix64(_mix64(sampling.seed) + sampling.choice)


def exponential_noise(key: int, position: int, vocab_size: int) -> NDArray[np.float64]:
    """For each token that competes for `position`."""
    key_high, key_low = divmod(key, 2**32)
    low = _mix32(np.array([position ^ key_low], np.uint32))
    high = _mix32(low ^ np.uint32(key_high))
    bits = _mix32(_mix32(np.arange(vocab_size, dtype=np.uint32) ^ low) + high)
    return -np.log1p(-(bits.astype(np.float64) + 0.5) / 2**32)


def _mix64(x: int) -> int:
    """SplitMix64's output function."""
    x = x + 0x9E3779B97F4A7C15 & _MASK64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK64
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK64
    return x ^ x >> 31


def _mix32(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finaliser."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ x >> np.uint32(shift)) * np.uint32(factor)
    return x ^ x >> np.uint32(16)

"""Sampling noise as a function of (seed, choice, position, token), with no generator state.

Each token draws an exponential waiting time, and the token with the greatest probability / time
wins. That is an exact sample, and it does not depend on the batch or on what was drawn before.
The native kernels compute the same hash.
"""

import torch

from ...ipc.sampling import Sampling

_MASK32 = 2**32 - 1
_MASK64 = 2**64 - 1


def sequence_key(sampling: Sampling) -> int:
    """64 bits that stand for the seed and the choice."""
    return _mix64(_mix64(sampling.seed) + sampling.choice)


def waiting_times(key: int, position: int, tokens: torch.Tensor) -> torch.Tensor:
    """float64, for int64 `tokens` that compete for `position`."""
    low = _mix32(torch.tensor(position ^ key & _MASK32))
    high = _mix32(low ^ key >> 32)
    bits = _mix32(_mix32(tokens ^ low) + high & _MASK32)
    return -torch.log1p(-(bits.double() + 0.5) / 2**32)


def _mix64(x: int) -> int:
    """SplitMix64's output function."""
    x = x + 0x9E3779B97F4A7C15 & _MASK64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK64
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK64
    return x ^ x >> 31


def _mix32(x: torch.Tensor) -> torch.Tensor:
    """MurmurHash3's finaliser."""
    x = (x ^ x >> 16) * 0x85EBCA6B & _MASK32
    x = (x ^ x >> 13) * 0xC2B2AE35 & _MASK32
    return x ^ x >> 16

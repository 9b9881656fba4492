"""Moves 4-bit codes from the order of safetensors to that of GGUF's blocks."""

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


def fold(pairs: Bytes, run: int = 32) -> Bytes:
    """Byte n of a row holds codes 2n and 2n + 1. In each `run`, it gets n and n + run / 2."""
    halves = np.ascontiguousarray(pairs).view(f"<u{run // 4}")
    first, last = halves[:, 0::2].copy(), halves[:, 1::2].copy()
    low = halves.dtype.type(int("0F" * halves.itemsize, 16))
    even = (first & low) | (last & low) << 4
    odd = (first >> 4 & low) | (last & ~low)
    return _alternate(even.view(np.uint8), odd.view(np.uint8))


def unpack(pairs: Bytes) -> Bytes:
    """A byte for each code."""
    return _alternate(pairs & np.uint8(15), pairs >> np.uint8(4))


def pack(codes: Bytes) -> Bytes:
    """From a byte for each code to folded runs of 32."""
    runs = np.ascontiguousarray(codes).view("V16")
    first, last = (runs[:, half::2].copy().view("<u8") for half in range(2))
    folded: Bytes = (first | last << 4).view(np.uint8)
    return folded


def _alternate(even: Bytes, odd: Bytes) -> Bytes:
    both = odd.astype("<u2", order="C")
    both <<= 8
    both |= even
    return both.view(np.uint8)

"""Rounds to Q8_0 what a back end has no exact kind for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

LARGEST_CODE = 127
TOP_EXPONENT = 7  # of a row's largest scale, so that a scale times a code is still an fp16


def round_to_bytes(values: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.int8]]:
    """From [rows, blocks, 32] to each block's step and its codes."""
    largest = np.abs(values)
    while largest.shape[2] > 1:  # several times as fast as numpy's own over so short an axis
        largest = np.maximum(largest[..., ::2], largest[..., 1::2])
    steps: NDArray[Any] = largest / np.float32(LARGEST_CODE)
    codes = np.rint(values / np.where(steps, steps, np.float32(1)))
    return steps[..., 0], codes.astype(np.int8)


def to_halves(scales: NDArray[np.float32]) -> tuple[NDArray[np.float16], NDArray[np.float32]]:
    """Splits [rows, scales] into fp16 and a power of two for each row, which has the range."""
    _, exponents = np.frexp(np.abs(scales).max(axis=1))
    gains = np.ldexp(np.float32(1), np.maximum(exponents - TOP_EXPONENT, -126))
    return (scales / gains[:, None]).astype(np.float16), gains

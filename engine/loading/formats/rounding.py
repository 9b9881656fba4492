"""Rounds to Q8_0 what a back end has no exact kind for."""

import numpy as np
from numpy.typing import NDArray

from .matrix import Weight

LARGEST_CODE = 127
TOP_EXPONENT = 7  # of a row's largest scale, so that a scale times a code is still an fp16


def largest_of_blocks(values: Weight) -> Weight:
    """Over the last axis, of 32. Numpy's own is several times as slow over so short a one."""
    largest = values.ravel()
    for _ in range(5):
        largest = np.maximum(largest[::2], largest[1::2])
    return largest.reshape(values.shape[:-1])


def round_to_bytes(values: Weight, largest: Weight) -> tuple[Weight, NDArray[np.int8]]:
    """Returns the step at which `largest` gets the largest code, and the codes."""
    steps = largest / np.float32(LARGEST_CODE)
    codes = np.rint(values / np.where(steps, steps, np.float32(1))[..., None])
    return steps, codes.astype(np.int8)


def to_halves(scales: NDArray[np.float32]) -> tuple[NDArray[np.float16], NDArray[np.float32]]:
    """Splits [rows, scales] into fp16 and a power of two for each row, which has the range."""
    _, exponents = np.frexp(np.abs(scales).max(axis=1))
    gains = np.ldexp(np.float32(1), np.maximum(exponents - TOP_EXPONENT, -126))
    return (scales / gains[:, None]).astype(np.float16), gains

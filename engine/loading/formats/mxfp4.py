"""Repacks MXFP4 as safetensors store it into GGUF's blocks, which hold the same values."""

import math

import numpy as np
from numpy.typing import NDArray

from .blocks import Blocks

KIND = "MXFP4"
BLOCK_SIZE, CODE_BYTES = 32, 16  # a block's weights, and the bytes that their 4-bit codes take
CODES, SCALES = "_blocks", "_scales"  # the ends of the two tensors' names
CODE_RMS = 2.93  # of the 16 values that a code stands for
ROWS_AT_ONCE = 128  # so that what is being repacked stays in the cache


def repack(codes: NDArray[np.uint8], scales: NDArray[np.uint8]) -> Blocks:
    """`codes` are [rows, blocks, CODE_BYTES], and `scales` [rows, blocks].

    A block's byte n holds codes 2n and 2n + 1. In GGUF it holds n and n + 16, and the scale leads.
    """
    blocks = np.empty(scales.shape, [("scale", np.uint8), ("codes", "V16")])
    blocks["scale"] = scales
    for start in range(0, len(blocks), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        halves = np.moveaxis(codes[rows].view("V8"), -1, 0).copy().view(np.uint8).astype("<u2")
        first, last = (halves | halves << 4) & 0x0F0F  # a code in each byte
        blocks["codes"][rows] = (first | last << 4).view("V16")
    stored = blocks.view(np.uint8).reshape(*scales.shape, 1 + CODE_BYTES)
    return Blocks(KIND, stored, BLOCK_SIZE, scales.shape[-1] * BLOCK_SIZE)


def stored_bytes(num_weights: int) -> int:
    return num_weights // BLOCK_SIZE * (1 + CODE_BYTES)


def scale_for(deviation: float) -> np.uint8:
    """The scale under which random codes come nearest to that standard deviation."""
    return np.uint8(127 + round(math.log2(deviation / CODE_RMS)))

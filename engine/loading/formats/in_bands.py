"""Makes a matrix a band of rows at a time, so that numpy's temporaries stay in the cache."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from .blocks import Blocks

BAND_WEIGHTS = 2**19
BAND_MULTIPLE = 32  # rows: transposed layouts are read in runs of at least so many
THREADS = 4
THREADED_BANDS = 8  # fewer are done before threads pay


def in_bands(make: Callable[[range], Blocks], rows: range, depth: int) -> Blocks:
    height = -(-BAND_WEIGHTS // (depth * BAND_MULTIPLE)) * BAND_MULTIPLE
    first = make(rows[:height])
    if len(rows) <= height:
        return first
    blocks = np.empty((len(rows), *first.blocks.shape[1:]), np.uint8)
    gains = np.empty(len(rows), np.float32)

    def fill(start: int) -> None:
        band = make(rows[start : start + height]) if start else first
        blocks[start : start + height] = band.blocks
        if band.gains is not None:
            gains[start : start + height] = band.gains

    starts = range(0, len(rows), height)
    with ThreadPoolExecutor(THREADS) as threads:
        list((threads.map if len(starts) >= THREADED_BANDS else map)(fill, starts))
    return replace(first, blocks=blocks, gains=None if first.gains is None else gains)

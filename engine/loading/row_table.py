"""An embedding too large for a device, of which a step reads a few rows on the host."""

import ctypes
import mmap
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from .formats.matrix import Matrix, Weight, dense

_madvise = ctypes.CDLL(None).madvise  # the module's own needs the whole mapping, not a view of it
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class RowTable:
    """A rank's rows, in the pieces and the format in which they are stored."""

    def __init__(
        self, pieces: Sequence[Matrix], own: range, on_disk: bool, scale: float = 1.0
    ) -> None:
        """`pieces` are all rows, in order. Unless `on_disk`, those in `own` are copied."""
        self.width, self.own, self.on_disk = pieces[0].shape[1], own, on_disk
        self._scale = np.float32(scale)
        self.pieces: list[Matrix] = []
        for start, piece in zip(accumulate(map(len, pieces), initial=0), pieces, strict=False):
            part = piece[max(own.start - start, 0) : max(own.stop - start, 0)]
            if len(part):
                self.pieces.append(part if on_disk else _copy(part))
        # Each piece's first row, and then the end of the last.
        self.starts = np.cumsum([own.start, *map(len, self.pieces)])

    def read(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """[rows, width], with zeros for those of other ranks."""
        numbers = self.starts.searchsorted(rows, side="right") - 1
        wanted = []
        for number in np.unique(numbers[(numbers >= 0) & (numbers < len(self.pieces))]):
            (places,) = (numbers == number).nonzero()
            wanted.append((places, self.pieces[number], rows[places] - self.starts[number]))
        if self.on_disk:
            for _, piece, indices in wanted:
                _request(_stored(piece), indices)
        values = np.zeros((len(rows), self.width), np.float32)
        for places, piece, indices in wanted:
            values[places] = dense(piece[indices])
        return values * self._scale


def _stored(piece: Matrix) -> Weight:
    return piece if isinstance(piece, np.ndarray) else piece.blocks


def _copy(piece: Matrix) -> Matrix:
    copy = _stored(piece).copy()
    return copy if isinstance(piece, np.ndarray) else replace(piece, blocks=copy)


def _request(stored: Weight, rows: NDArray[np.int64]) -> None:
    """Has the disk read these rows all at once. Page faults would take turns, and read far more."""
    row_bytes = stored[0].nbytes
    for address in (stored.ctypes.data + rows * stored.strides[0]).tolist():
        offset = address % mmap.PAGESIZE
        _madvise(address - offset, offset + row_bytes, mmap.MADV_WILLNEED)

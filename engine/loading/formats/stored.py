"""A quantised matrix that is still in its file's layout."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ....ipc.errors import StartupError
from .blocks import Blocks
from .in_bands import in_bands
from .matrix import Matrix
from .scheme import Scheme, Tensors

Rows = slice | NDArray[np.intp]


@dataclass(frozen=True, slots=True)
class Unrepacked:
    """Indexing it by `[rows]` or `[rows, first:end]` repacks that part, and reads no more."""

    name: str
    scheme: Scheme
    tensors: Tensors
    shape: tuple[int, int]

    def __getitem__(self, index: Rows | tuple[Rows, slice]) -> Blocks:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        cut, multiple = range(self.shape[1])[columns], self.scheme.row_multiple
        if isinstance(rows, slice):
            run = range(self.shape[0])[rows]
            if multiple == 1 or (
                run.step == 1 and run.start % multiple == len(run) % multiple == 0
            ):
                return self._repack(run, cut)
        wanted = np.arange(self.shape[0])[rows]
        start, stop = wanted.min() // multiple * multiple, (wanted.max() // multiple + 1) * multiple
        return self._repack(range(start, stop), cut)[wanted - start]

    def _repack(self, rows: range, cut: range) -> Blocks:
        def repack(band: range) -> Blocks:
            return self.scheme.repack(self.tensors, self.shape, band, cut)

        try:
            return in_bands(repack, rows, len(cut))
        except ValueError as error:
            raise StartupError(f"{self.name} is damaged: {error}") from None


Stored = Matrix | Unrepacked  # indexing either gives a Matrix

"""The weights of --dummy-weight, which need no file."""

import zlib
from math import prod

import numpy as np
from ml_dtypes import bfloat16

from ..formats.matrix import Matrix, Weight
from .checkpoint import Checkpoint


class RandomWeights(Checkpoint):
    """Seeded by name, so that every rank, device and run sees the same model."""

    ROW_SHIFT = 8
    PIECE_ROWS = 2**19

    def __contains__(self, name: str) -> bool:
        return False  # none is stored: each is made when it is asked for

    def digest(self) -> str:
        return "random"

    def table(self, module: str, num_rows: int, width: int) -> dict[str, Matrix]:
        piece = self.tensor(module, min(num_rows, self.PIECE_ROWS), width)
        return {f"{module}.{start}": piece for start in range(0, num_rows, len(piece))}

    def tensor(self, name: str, *shape: int) -> Weight:
        # These scales keep activations near 1 through any depth, as a trained model's are.
        mean, deviation = (1.0, 0.1) if "norm" in name else (0.0, shape[-1] ** -0.5)
        # Rows are overlapping windows on one random run: billions of draws would take minutes.
        rows = prod(shape[:-1])
        generator = np.random.default_rng(zlib.crc32(name.encode()))
        run = generator.normal(mean, deviation, (rows - 1) * self.ROW_SHIFT + shape[-1])
        windows = np.lib.stride_tricks.sliding_window_view(run.astype(bfloat16), shape[-1])
        return windows[:: self.ROW_SHIFT].reshape(shape)

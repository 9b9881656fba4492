"""The weights of --dummy-weight, which need no file."""

import zlib
from collections.abc import Callable, Mapping
from math import prod

import numpy as np
from ml_dtypes import bfloat16

from ..formats import mxfp4
from ..formats.matrix import Matrix, Weight
from .checkpoint import Checkpoint, WeightCount


class RandomWeights(Checkpoint):
    """Seeded by name, so that every rank, device and run sees the same model."""

    ROW_SHIFT = 8
    PIECE_ROWS = 2**19

    def __init__(self, quantized: Mapping[str, WeightCount] | None = None) -> None:
        self.quantized = quantized or {}

    def __contains__(self, name: str) -> bool:
        """None is stored, but a model asks so whether its experts are packed."""
        return mxfp4.KIND in self.quantized and name.endswith(mxfp4.CODES)

    def digest(self) -> str:
        return "random"

    def table(self, module: str, num_rows: int, width: int) -> dict[str, Matrix]:
        piece = self.tensor(module, min(num_rows, self.PIECE_ROWS), width)
        return {f"{module}.{start}": piece for start in range(0, num_rows, len(piece))}

    def tensor(self, name: str, *shape: int) -> Weight:
        generator = np.random.default_rng(zlib.crc32(name.encode()))
        # These scales keep activations near 1 through any depth, as a trained model's are.
        if name.endswith(mxfp4.SCALES):
            scale = mxfp4.scale_for((shape[-1] * mxfp4.BLOCK_SIZE) ** -0.5)
            return np.broadcast_to(scale, shape)
        if name.endswith(mxfp4.CODES):
            width = shape[-2] * shape[-1]
            return self._rows(shape, width, lambda size: generator.integers(0, 256, size, np.uint8))
        mean, deviation = (1.0, 0.1) if "norm" in name else (0.0, shape[-1] ** -0.5)
        return self._rows(
            shape, shape[-1], lambda size: generator.normal(mean, deviation, size).astype(bfloat16)
        )

    def _rows(self, shape: tuple[int, ...], width: int, draw: Callable[[int], Weight]) -> Weight:
        """They are overlapping windows on one random run: billions of draws would take minutes."""
        run = draw((prod(shape) // width - 1) * self.ROW_SHIFT + width)
        windows = np.lib.stride_tricks.sliding_window_view(run, width)
        return windows[:: self.ROW_SHIFT].reshape(shape)

"""Checks the kernels for quantised weights against the formats' own decoders."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from .....loading.formats.blocks import Blocks
from ....common.staging import Staging
from ....reference.mlp import gated
from ...forms import KINDS
from ...packed import linear
from .noise import Noise, row_errors

# Where a block has float16 scales, if not in its first bytes alone, and their relative sizes.
# A second one is that of the offsets, which centres the weights as a quantiser would.
HALVES: dict[str, dict[int, float]] = {
    "Q2_K": {80: 1, 82: 1.5},
    "Q3_K": {108: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
}
ORDERED_KINDS = {"Q4_0", "INT4", "Q8_0"}  # those that GPTQ's act-order comes in


class NoisyBlocks:
    """Matrices in which every bit of a block is random, as far as weights stay near depth**-0.5."""

    def __init__(self, kind: str) -> None:
        self._kind, self._generator = kind, np.random.default_rng(0)

    def __call__(self, rows: int, depth: int) -> Blocks:
        kind, draw = KINDS[self._kind], self._generator
        size = kind.header_bytes + kind.weights * (kind.low.width + kind.high.width) // 8
        blocks = draw.integers(0, 256, (rows, -(-depth // kind.weights), size), np.uint8)
        matrix = Blocks(self._kind, blocks, kind.weights, depth)
        if self._kind == "NVFP4":
            blocks[..., :4] %= 127
            deviations = matrix.dequantize().std(1) * depth**0.5
            return replace(matrix, gains=1 / deviations)
        if self._kind == "INT4":
            blocks[..., 2] %= 17
        elif self._kind == "FP8":
            blocks[blocks & 127 == 127] = 0  # not a number
        sizes = draw.uniform(0.5, 2, (*blocks.shape[:2], 1))
        self._write_scales(blocks, sizes)
        self._write_scales(blocks, sizes / (matrix.dequantize().std() * depth**0.5))
        return matrix

    def shuffled(self, matrix: Blocks, padding: int = 0) -> Blocks:
        """With its columns in a random order, in which that many are only padding."""
        order = np.maximum(self._generator.permutation(matrix.depth) - padding, -1)
        return replace(matrix, depth=matrix.depth - padding, order=order.astype(np.int32))

    def _write_scales(self, blocks: NDArray[np.uint8], sizes: NDArray[np.float64]) -> None:
        if self._kind == "MXFP4":
            blocks[..., :1] = 127 + np.log2(sizes).round()
        elif self._kind == "FP8":
            blocks[..., :4] = sizes.astype(np.float32).view(np.uint8)
        else:
            signs = self._generator.choice([-1, 1], sizes.shape)
            for at, factor in HALVES.get(self._kind, {0: 1}).items():
                halves = (signs * sizes * factor).astype(np.float16)
                blocks[..., at : at + 2] = halves.view(np.uint8)


def packed_error(
    kind: str, dtype: torch.dtype, device: torch.device, height: int = 40, depth: int = 1024
) -> float:
    """Of a gated layer on one row, a few and many, and of looking up rows."""
    noise, noisy = Noise(dtype), NoisyBlocks(kind)
    matrix = noisy(2 * height, depth)
    if kind in ORDERED_KINDS:
        matrix = noisy.shuffled(matrix)
    weight, errors = torch.from_numpy(matrix.dequantize()), []
    layer = linear.PackedLinear([matrix], dtype, Staging(device).allocate, gate="silu")
    for rows in (1, 3, 40, linear.FEW_ROWS + 1):
        x = noise(rows, depth)
        gates, ups = (x @ weight.T).chunk(2, 1)
        errors.append(row_errors(layer(x.to(device, dtype)), gated(gates, ups, "silu")))
    ids = torch.tensor([2 * height - 1, 0, 7], dtype=torch.int32)
    errors.append(row_errors(layer.look_up(ids.to(device), 0), weight[ids]))
    return float(torch.cat(errors).max())

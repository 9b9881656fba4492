"""Experts in MXFP4 as safetensors store them, repacked into GGUF's blocks one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .gguf_blocks import GgufBlocks

KIND = "MXFP4"
BLOCK_SIZE, CODE_BYTES = 32, 16  # a block's weights, and the bytes that their 4-bit codes take
CODES, SCALES = "_blocks", "_scales"  # the ends of the two tensors' names


@dataclass(frozen=True)
class Mxfp4Experts(Sequence[GgufBlocks]):
    """Views of the checkpoint. Only the expert that is asked for takes memory."""

    codes: NDArray[np.uint8]  # [experts, rows, blocks, CODE_BYTES]
    scales: NDArray[np.uint8]  # [experts, rows, blocks]
    columns: slice

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, expert: Any) -> Any:
        if isinstance(expert, slice):
            return Mxfp4Experts(self.codes[expert], self.scales[expert], self.columns)
        return repack(self.codes[expert], self.scales[expert])[:, self.columns]


def repack(codes: NDArray[np.uint8], scales: NDArray[np.uint8]) -> GgufBlocks:
    """Byte n holds codes 2n and 2n + 1. In GGUF it holds n and n + 16, and the scale leads."""
    spread = codes.astype("<u2", order="C")
    spread |= spread << 4
    spread &= 0x0F0F  # a code in each byte
    first, last = np.moveaxis(spread.view("V16"), -1, 0).copy().view(np.uint8)
    blocks = np.empty(scales.shape, [("scale", np.uint8), ("codes", "V16")])
    blocks["scale"], blocks["codes"] = scales, (first | last * 16).view("V16")
    stored = blocks.view(np.uint8).reshape(*scales.shape, 1 + CODE_BYTES)
    return GgufBlocks(KIND, stored, BLOCK_SIZE, scales.shape[-1] * BLOCK_SIZE)


def stored_bytes(num_weights: int) -> int:
    return num_weights // BLOCK_SIZE * (1 + CODE_BYTES)

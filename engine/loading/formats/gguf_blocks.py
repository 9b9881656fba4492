"""A matrix in one of GGUF's block formats, which can be cut without being decoded."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class GgufBlocks:
    """Indexed like an array: `[rows]`, or `[:, first:end]`."""

    kind: str  # GGUF's name for the format, such as "Q4_K"
    blocks: NDArray[np.uint8]  # [rows, blocks, bytes of a block]
    block_size: int  # weights in a block
    depth: int
    lead: int = 0  # weights at the start of the first block that were cut off

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.depth

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, index: slice | NDArray[np.intp] | tuple[slice, slice]) -> "GgufBlocks":
        if not isinstance(index, tuple):
            return replace(self, blocks=self.blocks[index])
        start, stop, _ = index[1].indices(self.depth)
        first, lead = divmod(self.lead + start, self.block_size)
        end = -(-(self.lead + stop) // self.block_size)
        return replace(self, blocks=self.blocks[index[0], first:end], depth=stop - start, lead=lead)

    def dequantize(self) -> NDArray[np.float32]:
        from gguf import GGMLQuantizationType
        from gguf.quants import dequantize

        data = np.ascontiguousarray(self.blocks).reshape(len(self), -1)
        values: NDArray[np.float32] = dequantize(data, GGMLQuantizationType[self.kind])
        return values[:, self.lead : self.lead + self.depth]


def dense(matrix: NDArray[Any] | GgufBlocks) -> NDArray[Any]:
    return matrix.dequantize() if isinstance(matrix, GgufBlocks) else matrix

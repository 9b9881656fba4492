"""A matrix in one of GGUF's block formats, which can be cut without being decoded."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

# The types that the cpu back end has kernels for. Others are decoded as they are loaded.
CPU_KINDS = frozenset({"Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4"})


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

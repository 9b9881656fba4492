"""A matrix in one of GGUF's block formats, which can be cut without being decoded."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

# The types that the cpu back end has kernels for. Others are decoded as they are loaded.
CPU_KINDS = frozenset(
    {"Q8_0", "Q4_0", "Q5_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"}
    | {"IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4", "INT4"}
)
# INT4 is our own: | fp16 scale | zero | nibbles as in Q4_0 |, for scale * (code - zero).


@dataclass(frozen=True, slots=True)
class GgufBlocks:
    """Indexed like an array: `[rows]`, or `[:, first:end]`."""

    kind: str  # GGUF's name for the format, such as "Q4_K"
    blocks: NDArray[np.uint8]  # [rows, blocks, bytes of a block]
    block_size: int  # weights in a block
    depth: int
    lead: int = 0  # weights at the start of the first block that were cut off
    gains: NDArray[np.float32] | None = None  # one that multiplies each row
    # For each stored weight of a row, the column that it belongs to, or -1 if it is padding.
    order: NDArray[np.int32] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.depth

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, index: slice | NDArray[np.intp] | tuple[slice, slice]) -> "GgufBlocks":
        if not isinstance(index, tuple):
            gains = None if self.gains is None else self.gains[index]
            return replace(self, blocks=self.blocks[index], gains=gains)
        start, stop, _ = index[1].indices(self.depth)
        first, lead = divmod(self.lead + start, self.block_size)
        end = -(-(self.lead + stop) // self.block_size)
        rows = self[index[0]]
        return replace(rows, blocks=rows.blocks[:, first:end], depth=stop - start, lead=lead)

    def dequantize(self) -> NDArray[np.float32]:
        values = self._decode() if self.gains is None else self._decode() * self.gains[:, None]
        if self.order is None:
            return values[:, self.lead : self.lead + self.depth]
        return values[:, np.argsort(self.order)[-self.depth :]]

    def _decode(self) -> NDArray[np.float32]:
        from gguf import GGMLQuantizationType
        from gguf.quants import dequantize

        blocks = np.ascontiguousarray(self.blocks)
        if self.kind != "INT4":
            values: NDArray[np.float32] = dequantize(
                blocks.reshape(len(self), -1), GGMLQuantizationType[self.kind]
            )
            return values
        scales, zeros, nibbles = np.split(blocks, [2, 3], axis=2)
        codes = np.dstack([nibbles & 15, nibbles >> 4]).astype(np.float32)
        values = (codes - zeros) * scales.view(np.float16)
        return values.reshape(len(self), -1)

"""A step's chunks, as the kernels that carry a state through them read them."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.batch import Batch
from ..sizes import DELTA_BLOCK
from ..transfer import upload


class Chunks(NamedTuple):
    """Each row of both is a chunk's (slot, first row, end row, whether it starts from a state)."""

    whole: Tensor  # [chunks, 4]
    blocks: Tensor  # [blocks, 5], with the block's own first row

    @staticmethod
    def of(batch: Batch, device: torch.device) -> "Chunks | None":
        ends = batch.counts.cumsum()
        columns = batch.slots, ends - batch.counts, ends, batch.starts > 0
        whole = np.stack(columns, axis=1, dtype=np.int32)[batch.num_decodes :]
        blocks = [(*row, at) for row in whole.tolist() for at in range(row[1], row[2], DELTA_BLOCK)]
        if not blocks:
            return None
        return Chunks(upload(whole, device), upload(np.array(blocks, np.int32), device))


@triton.jit
def read_chunk(entry):
    return (
        tl.load(entry).to(tl.int64),
        tl.load(entry + 1),
        tl.load(entry + 2),
        tl.load(entry + 3) > 0,
    )

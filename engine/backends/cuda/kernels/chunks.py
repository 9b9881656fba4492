"""A step's chunks, as the kernels that carry a state through them read them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.batch import Batch, Ints
from ..sizes import DELTA_BLOCK
from ..transfer import upload

# An entry is (slot, first row, end row, whether it starts from a state, a block's own first row).
ENTRY, END = tl.constexpr(5), tl.constexpr(2)

Commit = Callable[[], None]


class Chunks(NamedTuple):
    """In a step with drafts each sequence is a chunk of one block, and there are `commits`.

    A layer then leaves its states as they are, and adds a function that moves them on. That is
    called once the entries' ends have been cut back to the accepted rows.
    """

    whole: Tensor  # [chunks, ENTRY]
    blocks: Tensor  # [blocks, ENTRY]
    commits: list[Commit] | None = None

    @staticmethod
    def of(batch: Batch, device: torch.device) -> "Chunks | None":
        whole = entries_of(batch)[batch.num_decodes :]
        blocks = [
            (*row[:-1], at) for row in whole.tolist() for at in range(row[1], row[2], DELTA_BLOCK)
        ]
        if not blocks:
            return None
        return Chunks(upload(whole, device), upload(np.array(blocks, np.int32), device))


def entries_of(batch: Batch) -> Ints:
    """One for each sequence, with its first block."""
    firsts = batch.first_rows
    columns = batch.slots, firsts, firsts + batch.counts, batch.starts > 0, firsts
    return np.stack(columns, axis=1, dtype=np.int32)


@triton.jit
def read_chunk(entry):
    return (
        tl.load(entry).to(tl.int64),
        tl.load(entry + 1),
        tl.load(entry + END),
        tl.load(entry + 3) > 0,
    )

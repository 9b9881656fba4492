"""Replays a recorded forward pass for each step."""

from ...sampling.state import Logits
from ...step import Slot
from ..common.batch import Batch, PageTable
from ._native import Program
from .layers import Activation


class NativeModel:
    def __init__(self, program: Program, logits: Activation) -> None:
        self._program = program
        self._logits = logits

    def forward(self, batch: Batch, tables: list[PageTable]) -> Logits:
        rows, pages = (batch.tokens, batch.positions, batch.row_slots), [t.pages for t in tables]
        self._program.run(*rows, pages, batch.output_rows, batch.num_decodes)
        return self._logits.rows.padded()[:, : self._logits.width]

    def accept_drafts(self, counts: dict[Slot, int]) -> None:
        self._program.accept_drafts(counts)

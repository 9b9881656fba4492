"""Replays a recorded forward pass for each step."""

from ...sampling.state import Logits
from ...step import PageId
from ..batch import Batch, PageTable
from ._native import Program
from .recorder import Activation


class NativeModel:
    def __init__(self, program: Program, logits: Activation) -> None:
        self._program = program
        self._logits = logits

    def copy_page(self, source: PageId, destination: PageId) -> None:
        self._program.copy_page(source, destination)

    def forward(self, batch: Batch, table: PageTable) -> Logits:
        self._program.run(
            batch.tokens, batch.positions, batch.row_slots, table.pages, batch.output_rows
        )
        return self._logits.rows.padded()[:, : self._logits.width]

"""Replays a recorded forward pass for each step."""

from ...sampling.state import Logits
from ...step import Slot
from ..common.batch import Batch, PageTable
from ._native import Program
from .layers import Activation
from .ngrams import NgramInput


class NativeModel:
    def __init__(self, program: Program, logits: Activation, ngrams: list[NgramInput]) -> None:
        self._program = program
        self._logits = logits
        self._ngrams = ngrams

    def forward(self, batch: Batch, tables: list[PageTable]) -> Logits:
        for each in self._ngrams:
            each.fill(batch)
        rows, pages = (batch.tokens, batch.positions, batch.row_slots), [t.pages for t in tables]
        self._program.run(*rows, pages, batch.output_rows, batch.num_decodes)
        return self._logits.rows.padded()[:, : self._logits.width]

    def accept_drafts(self, counts: dict[Slot, int]) -> None:
        self._program.accept_drafts(counts)
        for each in self._ngrams:
            each.accept_drafts(counts)

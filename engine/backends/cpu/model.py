"""Replays a recorded forward pass for each step."""

from collections.abc import Callable

import torch
from torch import Tensor

from ... import collectives
from ...step import PageId
from ..batch import Batch, PageTable
from ._native import Program
from .recorder import Activation, Recorder


class NativeModel:
    def __init__(
        self, program: Program, build: Callable[[Recorder], Callable[[], Activation]]
    ) -> None:
        recorder = Recorder(program)
        self._program = program
        self._logits = build(recorder)()
        self._gathered_vocab_size = recorder.gathered_vocab_size

    def copy_page(self, source: PageId, destination: PageId) -> None:
        self._program.copy_page(source, destination)

    def forward(self, batch: Batch, table: PageTable) -> Tensor:
        self._program.run(
            batch.tokens, batch.positions, batch.row_slots, table.pages, batch.output_rows
        )
        logits = torch.from_numpy(self._logits.rows.padded()[:, : self._logits.width])
        if self._gathered_vocab_size:
            return collectives.all_gather(logits, self._gathered_vocab_size)
        return logits

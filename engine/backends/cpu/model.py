"""Replays a recorded forward pass for each step."""

import numpy as np

from ...sampling.state import Logits
from ...step import PageId
from ..common.batch import Batch, PageTable
from ..common.kv_exchange import KvExchange
from ._native import Program
from .layers import Activation


class NativeModel:
    def __init__(self, program: Program, logits: Activation, exchange: KvExchange) -> None:
        self._program = program
        self._logits = logits
        self._exchange = exchange

    def save_pages(self, pages: list[PageId]) -> bytes:
        data = self._program.save_pages(pages)
        if not self._exchange.full.sharded:
            return data.tobytes()
        from torch import from_numpy

        return self._exchange.full.all_heads(from_numpy(data)).numpy().tobytes()

    def load_pages(self, pages: list[PageId], data: bytes) -> None:
        self._program.load_pages(pages, np.ascontiguousarray(self._exchange.full.own_heads(data)))

    def copy_page(self, source: PageId, destination: PageId) -> None:
        self._program.copy_page(source, destination)

    def accept_drafts(self, counts: dict[int, int]) -> None:
        pass

    def forward(self, batch: Batch, tables: list[PageTable]) -> Logits:
        self._program.run(
            batch.tokens, batch.positions, batch.row_slots, tables[0].pages, batch.output_rows
        )
        return self._logits.rows.padded()[:, : self._logits.width]

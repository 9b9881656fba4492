"""Runs each step on the native kernels: the recorded forward pass, then the draws."""

from collections.abc import Sequence

import numpy as np

from ....ipc.sampling import Logprobs
from ...sampling.state import Logits, SamplingState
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
        if not self._exchange.sharded:
            return data.tobytes()
        from torch import from_numpy

        return self._exchange.all_heads(from_numpy(data)).numpy().tobytes()

    def load_pages(self, pages: list[PageId], data: bytes) -> None:
        self._program.load_pages(pages, np.ascontiguousarray(self._exchange.own_heads(data)))

    def copy_page(self, source: PageId, destination: PageId) -> None:
        self._program.copy_page(source, destination)

    def forward(self, batch: Batch, table: PageTable) -> Logits:
        self._program.run(
            batch.tokens, batch.positions, batch.row_slots, table.pages, batch.output_rows
        )
        return self._logits.rows.padded()[:, : self._logits.width]


class NativeSampler:
    def __init__(self, program: Program) -> None:
        self._program = program

    def draw(
        self, logits: Logits, states: Sequence[SamplingState], positions: Sequence[int]
    ) -> list[int]:
        draws = []
        for state, position in zip(states, positions, strict=True):
            s = state.sampling
            top_k = min(s.top_k, logits.shape[1])
            draws.append((s.temperature, top_k, s.top_p, s.min_p, state.key, position))
        return self._program.draw(logits, draws)

    def score(self, logits: Logits, tokens: Sequence[int], top: Sequence[int]) -> list[Logprobs]:
        return [Logprobs(*fields) for fields in self._program.score(logits, tokens, top)]

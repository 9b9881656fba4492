"""Embeds a step's n-grams before its replay, since their table may be in a mapped file."""

import numpy as np
from numpy.typing import NDArray

from ...loading.layers import NgramShard
from ...step import Slot
from ..common.batch import Batch, Ints
from ..common.ngrams import embed_ngrams, hashed_rows
from ._native import Rows, Storage


class NgramInput:
    def __init__(self, shard: NgramShard, storage: Storage, rows: Rows) -> None:
        self._shard, self._storage, self._rows = shard, storage, rows
        self._drafts: dict[Slot, Ints] = {}

    def fill(self, batch: Batch) -> None:
        parts, self._drafts = [], {}
        for n, tokens in enumerate(np.split(batch.tokens, batch.counts.cumsum()[:-1])):
            slot = int(batch.slots[n])
            state = self._state(slot)
            if not batch.starts[n]:
                state[:] = 0
            if n < batch.num_decodes and len(tokens) > 1:
                parts.append(embed_ngrams(self._shard, tokens, state.copy()))
                hashed_rows(self._shard.hash, tokens[:1], state)
                self._drafts[slot] = tokens[1:]
            else:
                parts.append(embed_ngrams(self._shard, tokens, state))
        self._rows.resize(len(batch.tokens))
        self._rows.padded()[:, : parts[0].shape[1]] = np.vstack(parts)

    def accept_drafts(self, counts: dict[Slot, int]) -> None:
        for slot, count in counts.items():
            hashed_rows(self._shard.hash, self._drafts[slot][:count], self._state(slot))

    def _state(self, slot: Slot) -> NDArray[np.float32]:
        return self._storage.state(slot, self._shard.state_index)

"""N-gram embeddings, whose table stays on the host.

The host must know a decode's token to look it up. So for a model that has them, each launch waits
for the step before it to end.
"""

import numpy as np
import torch
from torch import Tensor

from ...loading.layers import NgramShard
from ..common.batch import Batch
from ..common.ngrams import hashed_rows
from .kernels.chunks import END
from .transfer import download, upload


class NgramFeed:
    def __init__(self, shard: NgramShard, dtype: torch.dtype, device: torch.device) -> None:
        self.state_index, self._hash, self._table = shard.state_index, shard.hash, shard.table
        self._buffer = torch.empty(0, dtype=dtype, device=device)  # that graphs read
        self._embedded = self._buffer
        self._after_each_row = torch.empty(0)  # the states that a step with drafts may leave

    def reserve(self, rows: int) -> None:
        """For graphs of up to so many rows. Those captured before are of no use afterwards."""
        self._buffer = self._buffer.new_empty(rows, len(self._hash.sizes) * self._table.width)

    def look_up(self, batch: Batch, last_tokens: Tensor, states: Tensor, has_drafts: bool) -> None:
        """Ahead of the forward pass. Both tensors are by slot.

        The states move on, unless there are drafts: that is left to `commit`.
        """
        slots = upload(batch.slots.astype(np.int64), states.device)
        sampled, recent = download(last_tokens[slots]), download(states[slots])
        arrived = torch.cuda.Event()
        arrived.record()
        arrived.synchronize()

        # Each sequence's tokens stand behind its own last ones, so all hash as one long sequence.
        size, tokens = states.shape[1], batch.tokens.copy()
        tokens[batch.first_rows[: batch.num_decodes]] = sampled.numpy()[: batch.num_decodes]
        ends = (batch.counts + size).cumsum()[:, None]
        behind = ends - batch.counts[:, None] - size + np.arange(size)
        stream, is_new = np.empty(ends[-1, 0], np.int64), np.ones(ends[-1, 0], bool)
        is_new[behind] = False
        stream[behind] = np.where(batch.starts[:, None] > 0, recent.numpy(), 0) - 1
        stream[is_new] = tokens
        rows = hashed_rows(self._hash, stream, np.zeros(size, np.float32))[is_new]
        stops = np.flatnonzero(is_new)[:, None] + 1 if has_drafts else ends
        last = upload(
            (stream[stops - size + np.arange(size)] + 1).astype(np.float32), states.device
        )
        if has_drafts:
            self._after_each_row = last
        else:
            states[slots] = last

        values = upload(self._table.read(rows.ravel()).reshape(len(rows), -1), states.device)
        fits = len(values) <= len(self._buffer)
        self._embedded = self._buffer[: len(values)].copy_(values) if fits else values

    def commit(self, sequences: Tensor, states: Tensor) -> None:
        """`sequences` are entries as in `Chunks`, which end behind their accepted rows."""
        slots, ends = sequences[:, 0].long(), sequences[:, END.value].long()
        states[slots] = self._after_each_row[ends - 1]

    def take(self) -> Tensor:
        """A copy, which the model may overwrite."""
        embedded, self._embedded = self._embedded, self._buffer[: len(self._embedded)]
        return embedded.to(self._buffer.dtype, copy=True)

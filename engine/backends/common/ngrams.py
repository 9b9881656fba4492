"""Embeds n-grams on the host, for the back ends that know a step's tokens there."""

import numpy as np
from numpy.typing import NDArray

from ...loading.layers import NgramShard
from ...models.common.specs import NgramHash


def embed_ngrams(
    shard: NgramShard, tokens: NDArray[np.integer], state: NDArray[np.float32]
) -> NDArray[np.float32]:
    """`Layers.ngram_embedding` for one sequence, also given its state, which it updates."""
    rows = hashed_rows(shard.hash, tokens, state)
    return shard.table.read(rows.ravel()).reshape(len(tokens), -1)


def hashed_rows(
    hash: NgramHash, tokens: NDArray[np.integer], state: NDArray[np.float32]
) -> NDArray[np.int64]:
    """[tokens, heads]. `NgramSpec` says what the state holds."""
    history = np.concatenate([state.astype(np.int64) - 1, tokens])
    state[:] = history[len(tokens) :] + 1
    history[history < 0] = hash.end_token
    mixed = history[len(state) :] * hash.multipliers[0]
    hashes, has_ended = [], np.zeros(len(tokens), bool)
    for distance, multiplier in enumerate(hash.multipliers[1:], start=1):
        earlier = history[len(state) - distance : -distance]
        has_ended |= earlier == hash.end_token
        mixed = mixed ^ np.where(has_ended, hash.end_token, earlier) * multiplier
        hashes.append(mixed)
    by_head = np.stack(hashes, axis=1).repeat(len(hash.sizes) // len(hashes), axis=1)
    rows: NDArray[np.int64] = by_head % np.array(hash.sizes) + np.array(hash.offsets)
    return rows

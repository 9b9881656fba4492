"""Decides whether one stored matrix is both a model's embedding and its head."""

import numpy as np

from ...models.common.config import ModelConfig
from ..formats.matrix import dense
from .checkpoint import Checkpoint

ROWS_AT_ONCE = 1024  # that are compared


def vocabulary_names(config: ModelConfig, checkpoint: Checkpoint, *names: str) -> tuple[str, ...]:
    """Of the embedding's and the head's `names`, both or the one that serves for both.

    As in transformers, `tie_word_embeddings` lets either of the two stand for one that is not
    stored, and does not tie two that are stored and differ.
    """
    stored = tuple(name for name in names if name in checkpoint)
    if not config.tie_word_embeddings or (stored == names and _differ(config, checkpoint, *names)):
        return names
    return (stored or names)[:1]


def _differ(config: ModelConfig, checkpoint: Checkpoint, *names: str) -> bool:
    one, other = (checkpoint.matrix(name, config.vocab_size, config.hidden_size) for name in names)
    for start in range(0, config.vocab_size, ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        if (dense(one[rows]).astype(np.float32) != dense(other[rows]).astype(np.float32)).any():
            return True
    return False

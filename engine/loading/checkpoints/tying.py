"""Which stored matrices are a model's embedding and its head."""

import numpy as np

from ...models.common.config import ModelConfig
from ..formats.gguf_blocks import dense
from .checkpoint import Checkpoint

# A text model on its own, and in the two spellings of a multimodal checkpoint.
ROOTS = ("model", "language_model.model", "model.language_model")
HEADS = ("lm_head.weight", "language_model.lm_head.weight")
ROWS_AT_ONCE = 1024  # that are compared


def root_of(checkpoint: Checkpoint) -> str:
    """What the names of the text model's tensors begin with."""
    return next((root for root in ROOTS if f"{root}.norm.weight" in checkpoint), ROOTS[0])


def vocabulary_names(config: ModelConfig, checkpoint: Checkpoint) -> tuple[str, str | None]:
    """Of the embedding, and of the head unless the embedding serves as that too.

    As in transformers, `tie_word_embeddings` lets either of the two stand for one that is not
    stored, and does not tie two that are stored and differ.
    """
    embedding = f"{root_of(checkpoint)}.embed_tokens.weight"
    head = next((name for name in HEADS if name in checkpoint), None)
    if not config.tie_word_embeddings:
        return embedding, head or HEADS[0]
    if head and embedding not in checkpoint:
        return head, None
    return embedding, head if head and _differ(config, checkpoint, embedding, head) else None


def _differ(config: ModelConfig, checkpoint: Checkpoint, *names: str) -> bool:
    one, other = (checkpoint.matrix(name, config.vocab_size, config.hidden_size) for name in names)
    for start in range(0, config.vocab_size, ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        if (dense(one[rows]).astype(np.float32) != dense(other[rows]).astype(np.float32)).any():
            return True
    return False

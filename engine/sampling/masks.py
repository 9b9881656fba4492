"""What a grammar's mask does to a row of logits."""

import numpy as np
from numpy.typing import NDArray

from ..step import Masks
from .state import Logits

Mask = NDArray[np.uint8]

# What each byte of a mask adds to its 8 logits. Looking that up has no branch to mispredict.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
ADDENDS = np.where(_BITS, 0, -np.inf).astype(np.float32)


def split_masks(masks: Masks) -> dict[int, Mask]:
    """By draw."""
    if not masks.draws:
        return {}
    rows = np.frombuffer(masks.bits, np.uint8).reshape(len(masks.draws), -1)
    return dict(zip(masks.draws, rows, strict=True))


@np.errstate(invalid="ignore")  # an infinite logit becomes NaN, and the draw reports either
def apply_mask(logits: Logits, mask: Mask) -> None:
    logits += ADDENDS.take(mask, axis=0).ravel()[: len(logits)]

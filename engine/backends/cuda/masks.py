"""Applies a step's grammar masks on the device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...sampling.masks import ADDENDS
from ...step import Masks
from .transfer import upload


class Masker:
    def __init__(self, device: torch.device) -> None:
        self._addends = upload(ADDENDS, device)

    def apply(self, logits: Tensor, masks: Masks, rows: NDArray[np.intp]) -> Tensor:
        """`rows` has each draw's row. `logits` are left as they are, for the logprobs."""
        if not masks.draws:
            return logits
        device, count = logits.device, len(masks.draws)
        bits = upload(np.frombuffer(masks.bits, np.uint8), device)
        addends = self._addends.to(logits.dtype).index_select(0, bits.int()).view(count, -1)
        picked = upload(rows[masks.draws], device)
        return logits.index_copy(0, picked, logits[picked] + addends[:, : logits.shape[1]])

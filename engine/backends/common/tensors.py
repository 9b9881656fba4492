"""Hands weights over to the back ends that compute in torch."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from ml_dtypes import bfloat16

from ...loading.formats.matrix import Matrix, dense


def to_tensor(parts: Sequence[Matrix], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """A contiguous copy of `parts`, one above the other, with no reference to the checkpoint.

    It is allocated once: copies that were joined on the device would leave holes there.
    """
    heights = [len(part) for part in parts]
    whole = torch.empty((sum(heights), *parts[0].shape[1:]), dtype=dtype, device=device)
    for rows, part in zip(whole.split(heights), parts, strict=True):
        rows.copy_(_view(part, device))
    return whole


def _view(matrix: Matrix, device: torch.device) -> torch.Tensor:
    weight = dense(matrix)
    is_bf16 = weight.dtype == bfloat16  # torch does not know numpy's kind
    with warnings.catch_warnings(action="ignore"):  # that the view is read-only
        view = torch.from_numpy(weight.view(np.int16) if is_bf16 else weight)
    source = view.view(torch.bfloat16) if is_bf16 else view
    if (span := source.untyped_storage().nbytes() // source.itemsize) < source.numel():
        # Random weights' rows overlap, so the device can spread out a small part of the bytes.
        run = source.as_strided([span], [1]).to(device)
        source = run.as_strided(source.shape, source.stride())
    return source

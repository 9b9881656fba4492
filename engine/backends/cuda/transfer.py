"""Copies between the host and the device that never wait for the device.

Each goes through fresh pinned memory, which torch reuses only once the copy has run.
"""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def pinned(array: NDArray[Any]) -> Tensor:
    copy = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
    copy.numpy()[...] = array
    return copy


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return pinned(array).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """The result may be read after an event that is recorded behind this call."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return copy.copy_(tensor, non_blocking=True)

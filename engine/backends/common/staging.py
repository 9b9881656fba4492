"""Runs layers whose weights live in host memory, by copying them to the device at each call."""

from collections.abc import Callable
from math import prod

import torch
from torch import Tensor

from ...hardware.pinned import pinned_bytes
from ...models.common.builder import Op

ALIGNMENT = 256  # as the device's own allocations have, so that libraries choose the same kernels


def aligned(num_bytes: int) -> int:
    return -(-num_bytes // ALIGNMENT) * ALIGNMENT


class Staging:
    """One buffer on the device, which the weights of every staged layer are views of.

    So a layer's kernels need not know where its weights live, and a CUDA graph holds the copy.
    The buffer moves as it grows: a layer must keep its tensors, not their addresses.
    """

    def __init__(self, device: torch.device) -> None:
        self._storage = torch.UntypedStorage(0, device=device)
        self._taken: int | None = None  # bytes, while a staged layer is being built

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """For a weight: part of the buffer within `stage`, and otherwise memory of its own."""
        if self._taken is None:
            return torch.empty(shape, dtype=dtype, device=self._storage.device)
        start, num_bytes = self._taken, prod(shape) * dtype.itemsize
        self._taken += aligned(num_bytes)
        if self._taken > self._storage.nbytes():
            self._storage.resize_(self._taken)
        return self._first(self._taken)[start : start + num_bytes].view(dtype).view(shape)

    def stage(self, build: Callable[[], Op[Tensor]]) -> Op[Tensor]:
        self._taken = 0
        layer = build()
        staged, self._taken = self._first(self._taken), None
        kept = pinned_bytes(len(staged), staged.device).copy_(staged)

        def run(x: Tensor) -> Tensor:
            staged.copy_(kept, non_blocking=True)
            return layer(x)

        return run

    def _first(self, num_bytes: int) -> Tensor:
        view = torch.empty(0, dtype=torch.uint8, device=self._storage.device)
        return view.set_(self._storage, 0, (num_bytes,), (1,))

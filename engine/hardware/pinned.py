"""Host memory that a GPU can read and write by itself."""

import mmap
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from ...ipc.errors import StartupError
from ...ipc.memory import size

PORTABLE_AND_MAPPED = 0b11  # cudaHostRegister's flags


def pinned_bytes(num_bytes: int, device: torch.device) -> Tensor:
    """For `device` to reach. Unlike torch's pinned memory, it is not rounded up to a power of two,
    and it goes back to the system with its last view."""
    pages = mmap.mmap(-1, max(num_bytes, 1), mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # where the system has them
        pages.madvise(mmap.MADV_DONTFORK)  # a child process would get a copy of pinned pages
        pages.madvise(mmap.MADV_HUGEPAGE)  # which are quicker to pin
    array = np.frombuffer(pages, np.uint8)
    if device.type == "cuda":
        array[:: mmap.PAGESIZE] = 0  # or the driver would fault them in, while others wait for it
        runtime = torch.cuda.cudart()
        if error := int(
            runtime.cudaHostRegister(array.ctypes.data, len(array), PORTABLE_AND_MAPPED)
        ):
            raise StartupError(
                f"another {size(num_bytes)} of host memory cannot be pinned (CUDA error {error}); "
                "free some, or keep less there"
            )
        weakref.finalize(array, _unpin, array.ctypes.data, pages, device).atexit = False
    return torch.from_numpy(array)[:num_bytes]


def _unpin(address: int, pages: mmap.mmap, device: torch.device) -> None:
    """It holds `pages`, which must stay mapped until the device is done with them."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)

"""Programmatic dependent launch: on Hopper a kernel may start before the one ahead of it ends."""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda


@cache
def early_start(device: torch.device) -> dict[str, bool]:
    """Launch options for a kernel that calls `wait_for_inputs`."""
    supported = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9
    return {"EARLY": supported, "launch_pdl": supported}


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr):
    """Before this call a kernel may only read what no kernel writes, such as weights."""
    if EARLY:
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()

"""Finds out, before any weight is loaded, whether the back end works here for this model."""

import torch

from ...blueprint import Blueprint
from .heads import Heads
from .modules import build_modules

HEAD_DIMS = (64, 128, 256)
VECTOR = 8  # values that FlashInfer's activation loads at once


def obstacle(blueprint: Blueprint, dtype: torch.dtype = torch.bfloat16) -> str | None:
    """Why the back end cannot be used, or None. Builds FlashInfer's modules on the way."""
    config, shard = blueprint.config, blueprint.shard
    if (capability := torch.cuda.get_device_capability(blueprint.device)) < (8, 0):
        return f"it needs compute capability 8.0, and this GPU has {capability[0]}.{capability[1]}"
    if config.head_dim not in HEAD_DIMS:
        return f"FlashInfer takes head sizes {HEAD_DIMS}, and this model's is {config.head_dim}"
    if len(shard.mlp) % VECTOR:
        return f"the MLP's width, {config.intermediate_size}, is not a multiple of {VECTOR}"
    try:
        heads = Heads.of(blueprint, dtype)
        build_modules(heads, config.gate, blueprint.report)
        from .selfcheck import TOLERANCE, attention_error

        error = attention_error(heads, blueprint.device, qk_norm=True)
    except ImportError as missing:
        return f"{missing}; install Stoker with its `cuda` extra"
    except Exception as failure:  # compilers and FlashInfer raise all kinds
        return f"its kernels failed to build or run: {_gist(failure)}"
    if not error <= TOLERANCE:
        return f"FlashInfer's attention differs from the reference by {error:.0%}"
    return None


def _gist(failure: Exception) -> str:
    """A failed build's message is the whole log; its first error says the most."""
    lines = str(failure).splitlines() or [""]
    line = next((line for line in lines if "error:" in line or "not found" in line), lines[0])
    return f"{type(failure).__name__}: {line[:500]}"

"""Finds out, before any weight is loaded, whether the back end works here for this model."""

import torch

from .....ipc.errors import StartupError
from ....loading.rank_setup import RankSetup
from ..dtypes import Dtypes
from ..heads import kinds_of
from ..sizes import shape_obstacle
from .modules import build_modules
from .toolchain import INSTALL_EXTRA, prepare_toolchain


def obstacle(setup: RankSetup, dtype: torch.dtype = torch.bfloat16) -> str | None:
    """Why the back end cannot be used, or None. Builds FlashInfer's modules on the way."""
    if (capability := torch.cuda.get_device_capability(setup.device)) < (8, 0):
        return f"it needs compute capability 8.0, and this GPU has {capability[0]}.{capability[1]}"
    if problem := shape_obstacle(setup):
        return problem
    try:
        dtypes, mlps = Dtypes.of(setup, dtype), setup.config.mlps + setup.config.shared_experts
        prepare_toolchain(capability)
        kinds = [(heads, dtypes) for heads in kinds_of(setup)]
        build_modules(kinds, {mlp.gate for mlp in mlps}, setup.report)
        from .checks.model import TOLERANCE, kernel_errors

        for name, error in kernel_errors(setup, dtypes):
            if not error <= TOLERANCE:
                return f"its {name} differs from the reference by {error:.0%}"
    except StartupError as refusal:
        return str(refusal)
    except ImportError as missing:
        return f"{missing}; {INSTALL_EXTRA}"
    except Exception as failure:  # compilers and FlashInfer raise all kinds
        return f"its kernels failed to build or run: {_gist(failure)}"
    return None


def _gist(failure: Exception) -> str:
    """A failed build's message is the whole log; its first error says the most."""
    lines = str(failure).splitlines() or [""]
    line = next((line for line in lines if "error:" in line or "not found" in line), lines[0])
    return f"{type(failure).__name__}: {line[:500]}"

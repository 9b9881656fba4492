"""Builds the FlashInfer modules that the back end uses. FlashInfer caches them on disk."""

import os
import re
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch

from ...models.layers import Gate
from ...weights.builder import Report
from .heads import Heads

PHASE = "building FlashInfer modules"


def build_modules(heads: Heads, gate: Gate, report: Report) -> None:
    """All at once, since on first use they would compile one after another, mid-request."""
    _find_toolchain()
    os.environ.setdefault("FLASHINFER_USE_CUDA_NORM", "1")  # the other kind compiles per shape
    from flashinfer import activation, cascade, norm, prefill

    def build_attention(windowed: bool) -> None:
        dtypes = (heads.dtype, heads.kv_dtype, heads.dtype, torch.int32)  # q, KV, output, indices
        features = (0, windowed, False, False)  # no rotation, soft cap or fp16 sums
        prefill.get_batch_prefill_module("fa2", *dtypes, heads.head_dim, heads.head_dim, *features)

    with ThreadPoolExecutor() as pool:
        builds = [
            *(pool.submit(build_attention, kind) for kind in set(map(bool, heads.windows))),
            pool.submit(norm.get_norm_module),
            pool.submit(activation.get_act_and_mul_module, gate),
            pool.submit(cascade.get_cascade_module),
        ]
        report(PHASE, 0, len(builds))
        for done, build in enumerate(as_completed(builds), 1):
            build.result()
            report(PHASE, done, len(builds))


def _find_toolchain() -> None:
    """FlashInfer's own guesses fail in a venv that is not activated and on a slim toolkit."""
    if not shutil.which("ninja"):
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or _toolkit_of_nvcc()
    if home is None:
        return
    os.environ["CUDA_HOME"] = home
    if not Path(home, "include", "cublasLt.h").exists():  # torch's own wheels bring the headers
        wheels = Path(torch.__file__).parents[1] / "nvidia"
        for header in wheels.glob("*/include/cublasLt.h"):
            os.environ.setdefault("FLASHINFER_EXTRA_CUDAFLAGS", f"-isystem {header.parent}")


def _toolkit_of_nvcc() -> str | None:
    """Asks nvcc, since the one on the PATH may be a script far from its toolkit."""
    if not shutil.which("nvcc"):
        return None
    command = ["nvcc", "--dryrun", "-E", "-x", "cu", os.devnull]
    steps = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    top = re.search(r"^#\$ TOP=(.+)$", steps, re.MULTILINE)
    return str(Path(top[1]).resolve()) if top and Path(top[1], "bin", "nvcc").exists() else None

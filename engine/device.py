"""Chooses the device that runs the model."""

import ctypes
import logging
from typing import Literal

from ..ipc.errors import StartupError
from ..ipc.settings import EngineSettings, Placement

DeviceType = Literal["cpu", "cuda"]

log = logging.getLogger(__name__)


def choose_device(settings: EngineSettings, placement: Placement) -> DeviceType:
    asked = {settings.device, settings.backend} & {"cpu", "cuda"}
    if len(asked) == 2:
        raise StartupError(f"--backend {settings.backend} cannot run on --device {settings.device}")
    if "cpu" in asked or not (asked or _has_gpu_driver()):
        return "cpu"

    import torch

    if not torch.cuda.is_available():
        reason = "no GPU is visible" if torch.version.cuda else "this build of torch has no CUDA"
        if asked:
            raise StartupError(f"cuda was asked for, but {reason}")
        log.warning("WARNING: running on the CPU: there is an NVIDIA driver, but %s", reason)
        return "cpu"
    if (count := torch.cuda.device_count()) < placement.local_count:
        raise StartupError(f"{placement.local_count} GPUs are needed here, but {count} are visible")
    torch.cuda.set_device(placement.local_index)
    return "cuda"


def _has_gpu_driver() -> bool:
    """Spares a machine without one the seconds that importing torch takes."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True

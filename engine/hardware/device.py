"""Chooses the device that runs the model."""

import os
from typing import Literal, NamedTuple

from ...ipc.errors import StartupError
from ...ipc.settings import EngineSettings, Placement
from .driver import gpu_obstacle, has_card

DeviceType = Literal["cpu", "cuda"]


class DeviceChoice(NamedTuple):
    type: DeviceType
    slowdown: str = ""  # why a GPU that is present goes unused, with the cure


def choose_device(settings: EngineSettings, placement: Placement) -> DeviceChoice:
    asked = asked_device(settings)
    if asked == "cpu":
        obstacle = "--device cpu, --backend cpu or -ngl 0 asks for the CPU; leave it out"
    elif not (obstacle := gpu_obstacle(placement.local_index) or ""):
        _take_gpu(placement)
        return DeviceChoice("cuda")
    elif asked:
        raise StartupError(f"cuda was asked for, but {obstacle}")
    return DeviceChoice("cpu", f"the GPU is not used: {obstacle}" if has_card() else "")


def asked_device(settings: EngineSettings) -> DeviceType | None:
    asked = {settings.device, settings.backend} & {"cpu", "cuda"}
    if len(asked) == 2:
        raise StartupError(f"--backend {settings.backend} cannot run on --device {settings.device}")
    return None if not asked else "cpu" if "cpu" in asked else "cuda"


def use_expandable_segments() -> None:
    """Call before torch is imported. With fixed segments, steps of varying sizes would come to hold
    several times the memory of the largest one."""
    name = "PYTORCH_ALLOC_CONF" if "PYTORCH_ALLOC_CONF" in os.environ else "PYTORCH_CUDA_ALLOC_CONF"
    if "expandable_segments" not in (given := os.environ.get(name, "")):
        os.environ[name] = f"{given},expandable_segments:True".lstrip(",")


def _take_gpu(placement: Placement) -> None:
    import torch

    if (count := torch.cuda.device_count()) < placement.local_count:
        raise StartupError(f"{placement.local_count} GPUs are needed here, but {count} are visible")
    torch.cuda.set_device(placement.local_index)

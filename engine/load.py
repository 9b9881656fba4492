"""Loads the model onto the back end that suits the flags and the machine."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..ipc.errors import StartupError
from ..ipc.settings import BackendName, EngineSettings, Placement
from .backends.cuda.sizes import shape_obstacle
from .blueprint import Blueprint
from .device import DeviceChoice, asked_device, choose_device
from .memory import MemoryPlan
from .step import Runner
from .weights.builder import Report

ONLY_BACKEND = {
    "--quantization int8": "cpu",
    "--kv-cache-dtype int8": "cpu",
    "--kv-cache-dtype fp8": "cuda",
}

log = logging.getLogger(__name__)


def load_runner(settings: EngineSettings, placement: Placement, report: Report) -> Runner:
    """With several ranks, torch.distributed's default group must already join them."""
    device = choose_device(settings, placement)
    blueprint = Blueprint.read(settings, placement, device.type, report)
    backend, blueprint = _choose_backend(replace(blueprint, slowdown=device.slowdown), _obstacle)
    if blueprint.slowdown and placement.rank == 0:  # loading may take long
        log.warning("WARNING: %s", blueprint.slowdown)
    if backend == "cuda":
        from .backends.cuda.backend import load as load_cuda

        return load_cuda(blueprint)
    if backend == "reference":
        from .backends.reference.backend import load as load_reference

        return load_reference(blueprint)
    from .backends.cpu.backend import load as load_cpu

    return load_cpu(blueprint)


def plan_memory(
    settings: EngineSettings, placement: Placement, card_bytes: int | None
) -> tuple[BackendName, MemoryPlan]:
    """The plan that `load_runner` starts from, here or on cards with `card_bytes` free.

    It is that of the rank with the least room. No weights are read and no kernels are built.
    """
    if card_bytes and asked_device(settings) == "cpu":
        raise StartupError("--card cannot be combined with a flag that asks for the CPU")
    device = DeviceChoice("cuda") if card_bytes else choose_device(settings, placement)
    blueprint = Blueprint.read(settings, placement, device.type, lambda *_: None)
    blueprint = replace(blueprint, slowdown=device.slowdown)
    backend, blueprint = _choose_backend(blueprint, shape_obstacle)
    if backend == "cuda":
        from .backends.cuda.sizes import needs
    elif backend == "reference":
        from .backends.reference.backend import needs
    else:
        from .backends.cpu.backend import needs
    is_gguf = Path(settings.model_path).is_file()  # safetensors hold nothing quantised
    stored = blueprint.open_checkpoint().quantized if is_gguf else {}
    free, size = card_bytes or blueprint.free_memory(), placement.tp_size
    plans = [MemoryPlan.of(blueprint.for_rank(r, size), needs, stored, free) for r in range(size)]
    return backend, min(plans, key=lambda plan: (plan.num_pages, plan.left_bytes))


def _choose_backend(
    blueprint: Blueprint, obstacle_of: Callable[[Blueprint], str | None]
) -> tuple[BackendName, Blueprint]:
    """The blueprint comes back with the slowdown that the choice brings."""
    settings, slowly = blueprint.settings, "the reference back end is many times slower than cuda"
    backend: BackendName = blueprint.device_type
    if settings.backend == "reference":
        backend = "reference"
        if blueprint.device_type == "cuda":
            blueprint = replace(blueprint, slowdown=f"{slowly}; leave out --backend reference")
    elif backend == "cuda" and (obstacle := obstacle_of(blueprint)):
        if settings.backend == "cuda":
            raise StartupError(f"the cuda back end cannot run: {obstacle}")
        backend = "reference"
        blueprint = replace(blueprint, slowdown=f"{slowly}, which cannot run: {obstacle}")
    for flag in (
        f"--quantization {settings.quantization}",
        f"--kv-cache-dtype {settings.kv_cache_dtype}",
    ):
        if (needed := ONLY_BACKEND.get(flag, backend)) != backend:
            why = f" ({blueprint.slowdown})" if blueprint.slowdown and needed == "cuda" else ""
            raise StartupError(
                f"{flag} needs the {needed} back end, but the model would run on the {backend} "
                f"one{why}"
            )
    if backend == "cuda" and settings.speculation == "ngram":
        raise StartupError(
            "--speculation ngram: the cuda back end cannot check guessed tokens; use auto or none"
        )
    return backend, blueprint


def _obstacle(blueprint: Blueprint) -> str | None:
    """The ranks answer alike, since their steps' collectives have to match."""
    from .backends.cuda.readiness import obstacle

    reason, placement = obstacle(blueprint), blueprint.placement
    first = blueprint.least_of_ranks(placement.rank if reason else placement.tp_size)
    if first == placement.tp_size:
        return None
    if first == placement.rank != 0:  # rank 0 speaks for the rest, but does not know this
        log.warning("WARNING: the cuda back end cannot run on rank %d: %s", first, reason)
    return reason or f"it fails on another rank; the log of rank {first} says why"

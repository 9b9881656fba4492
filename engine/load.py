"""Loads the model onto the back end that suits the flags and the machine."""

import logging

from ..ipc.errors import StartupError
from ..ipc.settings import BackendName, EngineSettings, Placement
from .blueprint import Blueprint
from .device import choose_device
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
    blueprint = Blueprint.read(settings, placement, device, report)
    backend = _choose_backend(blueprint)
    _check_formats(settings, backend)
    if backend == "cuda":
        from .backends.cuda.backend import load as load_cuda

        return load_cuda(blueprint)
    if backend == "reference":
        from .backends.reference.backend import load as load_reference

        return load_reference(blueprint)
    from .backends.cpu.backend import load as load_cpu

    return load_cpu(blueprint)


def _choose_backend(blueprint: Blueprint) -> BackendName:
    if blueprint.settings.backend == "reference":
        return "reference"
    if blueprint.device_type == "cpu":
        return "cpu"
    return "cuda" if _cuda_works(blueprint) else "reference"


def _check_formats(settings: EngineSettings, backend: BackendName) -> None:
    for flag in (
        f"--quantization {settings.quantization}",
        f"--kv-cache-dtype {settings.kv_cache_dtype}",
    ):
        if (needed := ONLY_BACKEND.get(flag, backend)) != backend:
            raise StartupError(
                f"{flag} needs the {needed} back end, but the model would run on the {backend} one"
            )


def _cuda_works(blueprint: Blueprint) -> bool:
    """The ranks answer alike, since their steps' collectives have to match."""
    from .backends.cuda.readiness import obstacle

    reason = obstacle(blueprint)
    if blueprint.least_of_ranks(int(reason is None)):
        return True
    problem = f"the cuda back end cannot run: {reason or 'it fails on another rank'}"
    if blueprint.settings.backend == "cuda":
        raise StartupError(problem)
    log.warning("WARNING: %s. Using the reference back end, which is many times slower.", problem)
    return False

"""Runs one section and prints each finding as a line of JSON."""

import faulthandler
import json
import pkgutil
import signal
import sys
from collections.abc import Iterator
from importlib.metadata import version

from ....engine.hardware.device import choose_device, use_expandable_segments
from ....ipc.settings import EngineSettings, Placement
from .findings import Finding


def machine() -> Iterator[Finding]:
    import torch

    choose_device(EngineSettings(model_path="", device="cuda"), Placement())
    versions = {name: version(name) for name in ("torch", "triton", "flashinfer-python")}
    yield {"name": "machine", "gpu": torch.cuda.get_device_name(0), **versions}


if __name__ == "__main__":
    faulthandler.register(signal.SIGTERM, chain=True)
    use_expandable_segments()
    for finding in pkgutil.resolve_name(f"{__package__}.{sys.argv[1]}")():
        print(json.dumps(finding), flush=True)

"""Runs one section and prints each finding as a line of JSON."""

import faulthandler
import json
import pkgutil
import signal
import sys
from collections.abc import Iterator
from importlib.metadata import version

from .findings import Finding


def machine() -> Iterator[Finding]:
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("no GPU is visible to torch")
    versions = {name: version(name) for name in ("torch", "triton", "flashinfer-python")}
    yield {"name": "machine", "gpu": torch.cuda.get_device_name(0), **versions}


if __name__ == "__main__":
    faulthandler.register(signal.SIGTERM, chain=True)
    for finding in pkgutil.resolve_name(f"{__package__}.{sys.argv[1]}")():
        print(json.dumps(finding), flush=True)

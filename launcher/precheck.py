"""Checks a config.json in a process of its own, which keeps the engine's libraries out of ours."""

import subprocess
import sys
from pathlib import Path

from ..ipc.errors import StartupError

REFUSED = 3  # any other failure is left for the scheduler to meet and report


def check_config(folder: Path) -> None:
    command = [sys.executable, "-P", "-m", __name__, str(folder)]
    check = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if check.returncode == REFUSED:
        raise StartupError(check.stdout.strip())


if __name__ == "__main__":
    from ..engine.models.registry import read_config

    try:
        read_config(Path(sys.argv[1]))
    except StartupError as error:
        print(error)
        sys.exit(REFUSED)

"""Refuses an unsupported model by its config.json, before its weights are downloaded.

The check runs in a child process, so that the parent never imports the engine's libraries.
"""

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
    from ..engine.loading.checkpoints.opening import config_at

    try:
        config_at(Path(sys.argv[1]))
    except StartupError as error:
        print(error)
        sys.exit(REFUSED)

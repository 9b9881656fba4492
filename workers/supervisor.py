"""Runs the worker processes, from the parent's side."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from msgspec import json

from ..ipc.lifecycle import Role, WorkerSettings

MAX_TEMP_PATH_BYTES = 60  # the whole path of a Unix socket must fit in about 100


@dataclass(frozen=True)
class Worker:
    module: str
    role: Role
    environment: dict[str, str] = field(default_factory=dict)


class Supervisor:
    """Inside its `with` block the workers run; after it none is left, and no socket file."""

    def __init__(self, workers: list[Worker], store: socket.socket | None = None) -> None:
        """`store` is handed down to the rank that hosts torch.distributed's store."""
        self._workers = workers
        self._store = store
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        too_long = len(os.fsencode(tempfile.gettempdir())) > MAX_TEMP_PATH_BYTES
        self.directory = Path(tempfile.mkdtemp(prefix="stoker-", dir="/tmp" if too_long else None))
        try:
            for worker in self._workers:
                self._processes[worker.role.name] = self._spawn(worker)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        for process in self._processes.values():
            process.wait()
        shutil.rmtree(self.directory, ignore_errors=True)

    def configure(self, settings: WorkerSettings) -> None:
        """Let the workers load. Their input stays open: its end tells them that we have died."""
        line = json.encode(settings) + b"\n"
        for process in self._processes.values():
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError):  # `watch` reports the death
                process.stdin.write(line)

    def watch(self, on_death: Callable[[str], None]) -> None:
        """Whenever a worker ends, call `on_death` on another thread with a line that says how."""

        def wait(name: str, process: subprocess.Popen[bytes]) -> None:
            on_death(f"the {name} process {_describe_exit(process.wait())}")

        for item in self._processes.items():
            threading.Thread(target=wait, args=item, daemon=True).start()

    def _spawn(self, worker: Worker) -> subprocess.Popen[bytes]:
        role = json.encode(worker.role).decode()
        is_host = worker.role.placement.tp_size > 1 and worker.role.placement.hosts_store
        return subprocess.Popen(
            # -P: files in the current directory must not stand in for modules.
            [sys.executable, "-P", "-m", worker.module, str(self.directory), role],
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=[self._store.fileno()] if self._store and is_host else [],
            env=os.environ | worker.environment,
            process_group=0,  # Ctrl-C is for the parent alone
        )


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hint = "; the machine may have run out of memory" if -code == signal.SIGKILL else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"

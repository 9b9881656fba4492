"""Looks at the processes of the soak's own server."""

import json
from collections import Counter
from contextlib import suppress

import psutil

from ....workers.grammar.isolation import NUM_PROCESSES

FRONTEND = "frontend"
# A tokenizer starts processes to try grammars in as it comes to need them, and keeps them.
MAX_HELPERS = NUM_PROCESSES
PIPES_A_HELPER = 2


class Processes:
    def __init__(self, frontend: psutil.Process) -> None:
        self._frontend = frontend
        self._seen = {frontend}

    def workers(self) -> dict[str, psutil.Process]:
        """By name, which is in the JSON that ends a worker's command line."""
        found = {}
        with suppress(psutil.Error):
            self._seen.update(self._frontend.children(recursive=True))
            for child in self._frontend.children():
                with suppress(psutil.Error, ValueError, LookupError):  # it is starting, or dead
                    found[json.loads(child.cmdline()[-1])["name"]] = child
        return found

    def memory(self) -> dict[str, int]:
        """Resident bytes, less those that are backed by files."""
        sizes = {}
        for name, process in self._named().items():
            with suppress(psutil.Error):
                info = process.memory_info()
                sizes[name] = info.rss - info.shared
        return sizes

    def descriptors(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for name, process in self._named().items():
            with suppress(psutil.Error):
                sockets = len(process.net_connections("all"))
                counts[f"sockets of the {name}"] = sockets
                pipes = PIPES_A_HELPER * len(_helpers(name, process))
                counts[f"other descriptors of the {name}"] = process.num_fds() - sockets - pipes
        return counts

    def count_alive(self) -> Counter[str]:
        """Every process that was ever seen and is still there, but for the helpers."""
        named = {process: name for name, process in self._named().items()}
        helpers = {each for process, name in named.items() for each in _helpers(name, process)}
        counts: Counter[str] = Counter()
        for process in self._seen - helpers:
            with suppress(psutil.Error):
                is_dead = process.status() == psutil.STATUS_ZOMBIE
                # A dead orphan is for the system to reap, which in a container may be nobody.
                if process.is_running() and (not is_dead or process.parent() in named):
                    counts[named.get(process, f"stray process {process.pid}")] += 1
        return counts

    def _named(self) -> dict[str, psutil.Process]:
        return {FRONTEND: self._frontend} | self.workers()


def _helpers(name: str, worker: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return worker.children()[:MAX_HELPERS] if name.startswith("tokenizer") else []
    return []

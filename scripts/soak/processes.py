"""Looks at the processes of the soak's own server."""

import json
from collections import Counter
from contextlib import suppress

import psutil

FRONTEND = "frontend"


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
                counts[f"other descriptors of the {name}"] = process.num_fds() - sockets
        return counts

    def census(self) -> Counter[str]:
        """Whatever was ever seen and is still there. A live worker's helpers are its own affair."""
        counts: Counter[str] = Counter()
        named = {process: name for name, process in self._named().items()}
        for process in self._seen:
            with suppress(psutil.Error):
                if not process.is_running():
                    continue
                is_dead, parent = process.status() == psutil.STATUS_ZOMBIE, process.parent()
                if is_dead and parent in named:
                    counts[f"unreaped child of the {named[parent]}"] += 1
                elif not is_dead and not self._is_helper(process):
                    counts[named.get(process, f"stray process {process.pid}")] += 1
        return counts

    def _is_helper(self, process: psutil.Process) -> bool:
        return any(worker in process.parents() for worker in self.workers().values())

    def _named(self) -> dict[str, psutil.Process]:
        return {FRONTEND: self._frontend} | self.workers()

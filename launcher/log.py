"""Writes the log from a thread, because a full pipe would stop the event loop."""

import contextlib
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator

MAX_WAITING_LINES = 10_000
SECONDS_TO_FLUSH = 1.0


class BackgroundHandler(logging.Handler):
    """Drops lines while too many wait, and then says how many.

    With `logging.handlers.QueueListener` and a `StreamHandler`, a process whose log pipe is full
    never exits: `stop` and `logging.shutdown` both wait for the stuck write. This handler writes
    to the descriptor, holding no lock, and is waited for at most `SECONDS_TO_FLUSH`.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._num_dropped = 0
        self._writer = threading.Thread(target=self._write, name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= MAX_WAITING_LINES:
            self._num_dropped += 1
        else:
            self._report_dropped()
            self._lines.put(self.format(record))

    def finish(self) -> None:
        self._report_dropped()
        self._lines.put(None)
        self._writer.join(SECONDS_TO_FLUSH)

    def _report_dropped(self) -> None:
        if self._num_dropped:
            message = f"WARNING: {self._num_dropped} lines were dropped while nothing read the log"
            self._lines.put(self.format(logging.makeLogRecord({"msg": message})))
            self._num_dropped = 0

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            data = f"{line}\n".encode(errors="backslashreplace")
            with contextlib.suppress(OSError):  # the reader has gone, or the disk is full
                while data:
                    data = data[os.write(self._descriptor, data) :]


@contextlib.contextmanager
def background_log() -> Iterator[None]:
    """Stands in for the handler that `logging.basicConfig` made."""
    root = logging.getLogger()
    if sys.stderr is None:  # it was closed, so descriptor 2 may be anything by now
        yield
        return
    direct, handler = root.handlers, BackgroundHandler(sys.stderr.fileno())
    handler.setFormatter(direct[0].formatter if direct else None)
    root.handlers = [handler]
    try:
        yield
    finally:
        handler.finish()
        root.handlers = direct

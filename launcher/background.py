"""The parent's background work, any failure of which stops the server."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class BackgroundTasks:
    def __init__(self, fail: Callable[[BaseException], None]) -> None:
        self.fail = fail
        self._loop = asyncio.get_running_loop()
        self._running: set[asyncio.Future[None]] = set()

    def start(self, work: Awaitable[None]) -> asyncio.Future[None]:
        task = asyncio.ensure_future(work)
        self._running.add(task)
        task.add_done_callback(self._on_done)
        return task

    async def in_thread(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Like `asyncio.to_thread`, whose threads would make Ctrl-C wait for a whole download."""
        outcome: asyncio.Queue[Result | Exception] = asyncio.Queue()

        def work() -> None:
            try:
                self.call_from_thread(outcome.put_nowait, function(*arguments))
            except Exception as error:
                self.call_from_thread(outcome.put_nowait, error)

        threading.Thread(target=work, daemon=True).start()
        if isinstance(result := await outcome.get(), Exception):
            raise result
        return result

    def call_from_thread(self, function: Callable[..., None], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed: nobody is left to tell
            self._loop.call_soon_threadsafe(function, *arguments)

    def _on_done(self, task: asyncio.Future[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)

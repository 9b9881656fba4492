"""Stops a server in stages: drain, then save the cache. A second signal or a failure skips them."""

import asyncio
import logging
from collections.abc import Awaitable
from typing import Any, TypeVar

from ..frontend.client.client import EngineClient
from ..frontend.http.gate import DrainGate

SECONDS_TO_SAVE = 600  # the cache, after which a scheduler is taken to be stuck

Result = TypeVar("Result")

log = logging.getLogger(__name__)


class Shutdown:
    def __init__(self) -> None:
        self._failure: BaseException | None = None
        self.begun = asyncio.Event()
        self._drains = False
        self._is_signalled = False
        self._other_node_cause: BaseException | None = None
        self._stop_now: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def cause(self) -> BaseException | None:
        """Why the server stops. None if it was signalled here, and nothing failed."""
        return self._failure or (None if self._is_signalled else self._other_node_cause)

    def on_signal(self, drains: bool) -> None:
        if self._is_signalled:
            self.stop()
        self._is_signalled = True
        self._begin(drains)

    def on_leaving(self, cause: BaseException) -> None:
        """Drains because another node got SIGTERM. That is no failure if this one gets it too."""
        self._other_node_cause = self._other_node_cause or cause
        self._begin(drains=True)

    def stop(self, failure: BaseException | None = None) -> None:
        """Stops at once, without draining or saving the cache."""
        if not self._stop_now.done():
            self._failure = failure
            self._stop_now.set_result(None)
        self._begin(drains=False)

    async def drain(self, gate: DrainGate, seconds: int) -> None:
        if not (self._drains and seconds and gate.num_open) or self._stop_now.done():
            return
        log.info(
            "draining: %d open requests have up to %d s; signal again to stop at once",
            gate.num_open,
            seconds,
        )
        await self._within(seconds, gate.drain())
        if gate.num_open:
            log.warning("WARNING: %d requests were still open, and are failed", gate.num_open)

    async def save_cache(self, client: EngineClient, folder: str) -> None:
        if self._stop_now.done():
            return
        log.info("saving the cache to %s; press Ctrl-C again to stop at once", folder)
        problems = await self._within(SECONDS_TO_SAVE, client.save_cache())
        if problems is None:
            late = f"it took over {SECONDS_TO_SAVE} s"
            problems = ["it was interrupted" if self._stop_now.done() else late]
        if problems:
            log.warning("WARNING: not all of the cache was saved: %s", problems[0])
        else:
            log.info("saved the cache")

    def _begin(self, drains: bool) -> None:
        if not self.begun.is_set():
            self._drains = drains
            self.begun.set()

    async def _within(self, seconds: int, work: Awaitable[Result]) -> Result | None:
        """Returns None if the work runs out of time, or the server must stop at once."""
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self._stop_now]
        await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        return None if task.cancel() else task.result()

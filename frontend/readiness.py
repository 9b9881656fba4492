"""Follows the workers from their start until all are ready."""

import asyncio
import logging
import time
from collections.abc import Iterable

from ..ipc.lifecycle import Loading, ModelDefaults, Ready, TextInfo
from ..ipc.sequences import EngineInfo
from .admission import Model

SECONDS_BETWEEN_LINES = 2.0

log = logging.getLogger(__name__)


class Readiness:
    def __init__(self, workers: Iterable[str]) -> None:
        self.loading = Loading("starting")
        self._system_prompt: list[int] = []
        self.joining: set[str] = set()  # the ranks that have come to the rendezvous
        self._waiting_for = set(workers)
        self._engine: EngineInfo | None = None
        self._defaults = ModelDefaults()
        self._text = TextInfo()
        self._logged_at = 0.0
        self._all_ready = asyncio.Event()

    def on_loading(self, loading: Loading) -> None:
        now = time.monotonic()
        if loading.phase != self.loading.phase:
            log.info("%s", loading.phase)
            self._logged_at = now
        elif loading.total and now - self._logged_at >= SECONDS_BETWEEN_LINES:
            log.info("%s: %d%%", loading.phase, 100 * loading.done // loading.total)
            self._logged_at = now
        self.loading = loading

    def on_ready(self, ready: Ready) -> None:
        self._waiting_for.discard(ready.worker)
        if ready.engine and (not self._engine or ready.engine.num_pages < self._engine.num_pages):
            self._engine = ready.engine  # what fits the smallest pool fits every replica
        self._defaults = ready.defaults or self._defaults
        self._text = ready.text or self._text
        self._system_prompt = ready.system_prompt or self._system_prompt
        if not self._waiting_for:
            self._all_ready.set()

    async def wait(self) -> Model:
        await self._all_ready.wait()
        assert self._engine is not None
        return Model(self._engine, self._defaults, self._text, self._system_prompt)

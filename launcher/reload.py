"""Answers SIGHUP by reading the keys and the system prompt again."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

from ..frontend.client.client import EngineClient
from ..frontend.errors import ApiError
from ..ipc.errors import StartupError
from .background import BackgroundTasks
from .settings import ServerSettings

log = logging.getLogger(__name__)


class Reloader:
    """Each is reloaded by itself, so a revoked key never waits for a prompt to be computed."""

    def __init__(
        self, settings: ServerSettings, client: EngineClient, tasks: BackgroundTasks
    ) -> None:
        self._settings, self._client, self._tasks = settings, client, tasks
        self._system_prompt = settings.workers.system_prompt
        self._requests: list[asyncio.Event] = []
        self._is_ready = asyncio.Event()
        client.when_ready.append(self._is_ready.set)
        if settings.http.keyring.has_keys:
            self._start("keys", self._reload_keys)
        if self._system_prompt:
            self._start("system prompt", self._reload_system_prompt)

    def on_signal(self) -> None:
        if self._settings.topology.node_rank:
            log.info("SIGHUP: nothing to reload here; node 0 reads the keys and the system prompt")
        elif not self._requests:
            log.info("SIGHUP: nothing to reload, since there are no keys and no system prompt")
        for requested in self._requests:
            requested.set()

    def _start(self, what: str, reload: Callable[[], Awaitable[None]]) -> None:
        async def follow() -> NoReturn:
            while True:
                await requested.wait()
                requested.clear()  # signals that come during a reload make one more
                try:
                    await reload()
                except (StartupError, ApiError) as error:
                    log.error("ERROR: keeping the old %s: %s", what, error)
                except Exception:  # no file is worth the streams
                    log.exception("ERROR: keeping the old %s", what)

        self._requests.append(requested := asyncio.Event())
        self._tasks.start(follow())

    async def _reload_keys(self) -> None:
        keyring = self._settings.http.keyring
        keyring.replace(await self._tasks.in_thread(self._settings.read_keys))
        log.info("reloaded %s", keyring.describe())

    async def _reload_system_prompt(self) -> None:
        await self._is_ready.wait()
        text = await self._tasks.in_thread(self._settings.read_system_prompt)
        if text is None or text == self._system_prompt:
            log.info("the system prompt is unchanged")
            return
        log.info("computing the new system prompt; chats use the old one meanwhile")
        num_tokens = await self._client.replace_system_prompt(text)
        self._system_prompt = text
        log.info("reloaded the system prompt (%d tokens)", num_tokens)

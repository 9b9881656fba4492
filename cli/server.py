"""The parent process's event loop, from the first /health to the last open request."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web
from msgspec.structs import replace

from ..frontend.app import create_app
from ..frontend.pipeline import Pipeline
from ..ipc.errors import StartupError
from ..ipc.lifecycle import Loading, WorkerSettings
from ..workers.download import find_model
from ..workers.supervisor import Supervisor
from .flags import ServerSettings
from .layout import Layout

BACKLOG = 4096
SECONDS_TO_FLUSH = 1.0  # for open requests to be told that the server is going

log = logging.getLogger(__name__)


class Server:
    def __init__(self, settings: ServerSettings, layout: Layout, supervisor: Supervisor) -> None:
        self._settings = settings
        self._supervisor = supervisor
        self._pipeline = Pipeline(
            supervisor.directory,
            tokenizers=[worker.role.name for worker in layout.tokenizers],
            schedulers=[worker.role.name for worker in layout.schedulers],
        )
        self._stopping = asyncio.Event()
        self._failure: BaseException | None = None

    async def run(self, port: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            self._loop.add_signal_handler(number, self._stop)
        self._supervisor.watch(lambda how: self._call_from_thread(self._stop, StartupError(how)))
        threading.Thread(target=self._find_model, daemon=True).start()

        runner = web.AppRunner(
            create_app(self._pipeline, self._settings.served_model_name),
            handler_cancellation=True,  # so that a client's leaving stops its work
            shutdown_timeout=SECONDS_TO_FLUSH,
            access_log=None,
        )
        await runner.setup()
        site = web.SockSite(runner, port, backlog=BACKLOG)
        await site.start()
        listening = asyncio.create_task(self._listen())
        announcing = asyncio.create_task(self._announce(site.name))

        await self._stopping.wait()
        announcing.cancel()
        listening.cancel()
        cause = f": {self._failure}" if self._failure else ""
        self._pipeline.close(f"The server is shutting down{cause}.")
        await runner.cleanup()
        if self._failure:
            raise self._failure

    def _stop(self, failure: BaseException | None = None) -> None:
        if not self._stopping.is_set():
            self._failure = failure
            self._stopping.set()

    async def _listen(self) -> None:
        try:
            await self._pipeline.listen()
        except Exception as error:
            self._stop(error)

    def _find_model(self) -> None:
        """On a daemon thread, so that Ctrl-C need not wait for a download."""
        report = partial(self._call_from_thread, self._pipeline.readiness.on_loading)
        try:
            folder = find_model(
                self._settings.model, not self._settings.engine.dummy_weight, report
            )
        except Exception as error:
            self._call_from_thread(self._stop, error)
        else:
            self._call_from_thread(self._load, folder)

    def _load(self, folder: Path) -> None:
        self._pipeline.readiness.on_loading(Loading("starting the engine"))
        engine = replace(self._settings.engine, folder=str(folder))
        self._supervisor.configure(
            WorkerSettings(engine=engine, chat_template=self._settings.chat_template)
        )

    async def _announce(self, url: str) -> None:
        log.info("listening on %s", url)
        await self._pipeline.ready.wait()
        gc.freeze()  # what is loaded stays, and walking it would pause the streams
        engine = self._pipeline.model().engine
        log.info(
            "ready on %s: %s, back end %s, context %d tokens, KV pool %d tokens",
            url,
            self._settings.served_model_name,
            engine.backend,
            engine.context_length,
            engine.num_pages * engine.page_size,
        )

    def _call_from_thread(self, function: Callable[..., None], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed: nobody is left to tell
            self._loop.call_soon_threadsafe(function, *arguments)

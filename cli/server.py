"""The parent process's event loop, from the first /health to the last open request."""

import asyncio
import contextlib
import gc
import logging
import signal
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from ..frontend.llamacpp.slot_files import SlotFiles
from ..frontend.pipeline import Pipeline
from ..frontend.stats.log import background_log
from ..frontend.transfers import Transfers
from ..ipc.errors import StartupError
from ..ipc.lifecycle import Loading, WorkerSettings
from ..workers.download import find_model
from ..workers.precheck import check_config
from ..workers.supervisor import Supervisor
from .http import serve_http
from .layout import Layout
from .nodes import FirstNode, OtherNode
from .settings import ServerSettings
from .sockets import Sockets
from .summary import summarize
from .terms import read_terms

SECONDS_TO_SAVE = 600  # the cache, after which a scheduler is taken to be stuck

Result = TypeVar("Result")

log = logging.getLogger(__name__)


class Server:
    """On a node other than 0 it serves no HTTP, and only looks after its ranks."""

    def __init__(
        self, settings: ServerSettings, layout: Layout, supervisor: Supervisor, sockets: Sockets
    ) -> None:
        self._settings = settings
        self._layout = layout
        self._supervisor = supervisor
        self._http = sockets.http
        self._pipeline = Pipeline(
            supervisor.directory,
            workers=[worker.role.name for worker in layout.workers],
            tokenizers=[worker.role.name for worker in layout.tokenizers],
            replicas=[worker.role.name for worker in layout.leaders],
            num_slots=settings.num_slots,
        )
        self._node = (
            OtherNode(settings.topology, self._stop)
            if settings.topology.node_rank
            else FirstNode(settings.topology, sockets, self._stop)
        )
        # The cache folder is on a disk, whereas the temporary one may be held in memory.
        self._transfers = Transfers(
            Path(settings.engine.cache_dir or supervisor.directory) / "transfers"
        )
        self._slot_files = SlotFiles(settings.slot_folder) if settings.slot_folder else None
        self._can_save = False  # there is a cache folder, and every worker is ready and alive
        self._stopping = asyncio.Event()
        self._saving: asyncio.Future[list[str]] | None = None
        self._failure: BaseException | None = None

    async def run(self, early_signals: list[int]) -> None:
        self._loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            self._loop.add_signal_handler(number, self._stop)
        if early_signals:
            return
        self._supervisor.watch(lambda how: self._call_from_thread(self._stop, StartupError(how)))
        tasks = [self._start(self._load())]
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(background_log())
            stack.callback(self._start(self._pipeline.listen()).cancel)
            url = None
            if self._http is not None:
                parts = self._settings, self._pipeline, self._transfers, self._slot_files
                url = await stack.enter_async_context(serve_http(self._http, *parts))
            tasks.append(self._start(self._prepare(url)))

            await self._stopping.wait()
            for task in tasks:
                task.cancel()
            cause = f": {self._failure}" if self._failure else ""
            self._pipeline.close(f"The server is shutting down{cause}.")
            if self._can_save:
                await self._save_cache()
            self._node.leave(self._failure)
        if self._failure:
            raise self._failure

    def _stop(self, failure: BaseException | None = None) -> None:
        if failure is not None:
            self._can_save = False
        if self._saving is not None and self._saving.cancel():  # a second signal, or a death
            self._failure = failure
        if not self._stopping.is_set():
            self._failure = failure
            self._stopping.set()

    async def _save_cache(self) -> None:
        self._saving = asyncio.ensure_future(
            asyncio.wait_for(self._pipeline.save_cache(), SECONDS_TO_SAVE)
        )
        folder = self._settings.engine.cache_dir
        log.info("saving the cache to %s; press Ctrl-C again to stop at once", folder)
        try:
            problems = await self._saving
        except asyncio.CancelledError:
            problems = ["it was interrupted"]
        except TimeoutError:
            problems = [f"it took over {SECONDS_TO_SAVE} s"]
        if problems:
            log.warning("WARNING: not all of the cache was saved: %s", problems[0])
        else:
            log.info("saved the cache")

    def _start(self, work: Awaitable[None]) -> asyncio.Future[None]:
        """A task whose failure stops the server."""

        def on_done(task: asyncio.Future[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._stop(error)

        task = asyncio.ensure_future(work)
        task.add_done_callback(on_done)
        return task

    async def _load(self) -> None:
        settings, topology = self._settings, self._settings.topology
        on_loading = self._pipeline.readiness.on_loading
        report = partial(self._call_from_thread, on_loading)
        with_weights = not settings.engine.dummy_weight
        folder = await self._in_thread(
            find_model, settings.model, with_weights, report, check_config
        )
        engine = replace(settings.engine, folder=str(folder))
        rendezvous = None
        if topology.tp_size > 1:
            on_loading(Loading("joining the ranks"))
            terms = await self._in_thread(read_terms, engine, topology)
            rendezvous = await self._node.meet(terms)
        on_loading(Loading("starting the engine"))
        self._supervisor.configure(
            WorkerSettings(
                engine=engine,
                chat_template=settings.chat_template,
                system_prompt=settings.system_prompt,
                tool_call_parser=settings.tool_call_parser,
                reasoning_parser=settings.reasoning_parser,
                defaults=settings.sampling_defaults,
                rendezvous=rendezvous,
            )
        )
        if rendezvous is not None:
            await self._call_roll(rendezvous.seconds)

    async def _call_roll(self, seconds: int) -> None:
        await asyncio.sleep(seconds)
        names = [worker.role.name for worker in self._layout.schedulers]
        if absent := [name for name in names if name not in self._pipeline.readiness.joining]:
            raise StartupError(
                f"{' and '.join(absent)} did not join within --dist-timeout ({seconds} s)"
            )

    async def _prepare(self, url: str | None) -> None:
        engine = (await self._pipeline.prepare()).engine
        if url is not None:
            self._transfers.clear()  # only now is the cache folder known to be this server's
            if self._slot_files:
                self._slot_files.unfinished.clear()
            self._can_save = bool(self._settings.engine.cache_dir) and not self._stopping.is_set()
        gc.freeze()  # what is loaded stays, and walking it would pause the streams
        log.info("%s", summarize(self._settings, engine, url))

    async def _in_thread(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """On a daemon thread, so that Ctrl-C need not wait for a download."""
        outcome: asyncio.Queue[Result | Exception] = asyncio.Queue()

        def work() -> None:
            try:
                self._call_from_thread(outcome.put_nowait, function(*arguments))
            except Exception as error:
                self._call_from_thread(outcome.put_nowait, error)

        threading.Thread(target=work, daemon=True).start()
        if isinstance(result := await outcome.get(), Exception):
            raise result
        return result

    def _call_from_thread(self, function: Callable[..., None], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed: nobody is left to tell
            self._loop.call_soon_threadsafe(function, *arguments)

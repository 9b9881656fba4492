"""The parent process's event loop, from the first /health to the last open request."""

import asyncio
import contextlib
import gc
import logging
import signal
from functools import partial

from msgspec.structs import replace

from ..frontend.client.client import EngineClient
from ..frontend.http.gate import Gate
from ..hub.find import find_model
from ..hub.held import hold
from ..ipc.errors import StartupError
from ..ipc.lifecycle import Loading, Role, WorkerSettings
from .background import BackgroundTasks
from .http import serve_http
from .log import background_log
from .nodes.agreement import shared_settings
from .nodes.link import Leaving
from .nodes.membership import FollowerNode, HeadNode
from .precheck import check_config
from .recovery import Recovery
from .settings import ServerSettings
from .shutdown import Shutdown
from .sockets import Sockets
from .summary import summarize
from .supervisor import Supervisor
from .workers import WorkerPlan

log = logging.getLogger(__name__)


async def run_server(
    settings: ServerSettings,
    plan: WorkerPlan,
    supervisor: Supervisor,
    sockets: Sockets,
    early_signals: list[int],
) -> None:
    server = Launcher(settings, plan, supervisor, sockets)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, server.on_signal, number)
    if not early_signals:
        await server.run()


class Launcher:
    """On a node other than 0 it serves no HTTP, and only looks after its ranks."""

    def __init__(
        self, settings: ServerSettings, plan: WorkerPlan, supervisor: Supervisor, sockets: Sockets
    ) -> None:
        self._settings = settings
        self._plan = plan
        self._supervisor = supervisor
        self._http = sockets.http
        self._client = EngineClient(
            supervisor.directory,
            workers=[worker.role.name for worker in plan.workers],
            tokenizers=[worker.role.name for worker in plan.tokenizers],
            replicas=[worker.role.name for worker in plan.leaders],
        )
        self._shutdown = shutdown = Shutdown()
        self._tasks = BackgroundTasks(shutdown.stop)
        self._node = (
            FollowerNode(settings.topology, shutdown, self._on_order)
            if settings.topology.node_rank
            else HeadNode(settings.topology, sockets, shutdown, self._on_loss)
        )
        self._recovery = Recovery(
            settings.recovery, plan, supervisor, self._client.outages, self._node, self._tasks
        )
        self._gate = Gate()
        self._is_serving = False
        self._is_leaving = False  # and waits for node 0 to drain

    async def run(self) -> None:
        settings, client, shutdown, tasks = (
            self._settings,
            self._client,
            self._shutdown,
            self._tasks,
        )
        self._supervisor.watch(partial(tasks.call_from_thread, self._on_loss))
        starting = [tasks.start(self._load())]
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(background_log())
            stack.callback(tasks.start(client.listen(self._on_loss)).cancel)
            url = None
            if self._http is not None:
                parts = settings, client, self._gate, self._supervisor.directory
                url = await stack.enter_async_context(serve_http(self._http, *parts))
            starting.append(tasks.start(self._prepare(url)))

            await shutdown.begun.wait()
            for task in starting:
                task.cancel()
            await shutdown.drain(self._gate, settings.recovery.drain_timeout)
            self._recovery.end()
            cause = f": {shutdown.cause}" if shutdown.cause else ""
            client.close(f"The server is shutting down{cause}.")
            if self._is_serving and settings.engine.cache_dir:
                await shutdown.save_cache(client, settings.engine.cache_dir)
            failure = shutdown.cause  # what dies from here on is no failure
            self._node.leave(failure)
        if failure and not self._is_leaving:
            raise failure

    def on_signal(self, number: int) -> None:
        drains = number == signal.SIGTERM
        may_wait = drains and not self._is_leaving
        if may_wait and isinstance(self._node, FollowerNode) and self._node.tell(Leaving()):
            log.info("waiting for node 0 to drain; signal again to stop at once")
            self._is_leaving = True
        else:
            self._shutdown.on_signal(drains)

    def _on_loss(self, role: Role, how: str) -> None:
        self._recovery.on_loss(role, how)

    def _on_order(self, replica: int, epoch: int) -> None:
        self._recovery.on_order(replica, epoch)

    async def _load(self) -> None:
        settings, topology = self._settings, self._settings.topology
        on_loading = self._client.readiness.on_loading
        report = partial(self._tasks.call_from_thread, on_loading)
        with_weights = not settings.engine.dummy_weight
        path = await self._tasks.in_thread(
            find_model, settings.model, with_weights, report, check_config, settings.revision
        )
        engine = replace(settings.engine, model_path=str(path))
        engine = await self._tasks.in_thread(hold, engine, self._supervisor.directory)
        rendezvous = None
        if topology.tp_size > 1:
            on_loading(Loading("joining the ranks"))
            shared = await self._tasks.in_thread(shared_settings, engine, topology)
            rendezvous = await self._node.meet(shared)
        on_loading(Loading("starting the engine"))
        self._recovery.configure(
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
        names = [worker.role.name for worker in self._plan.schedulers]
        if absent := [name for name in names if name not in self._client.readiness.joining]:
            raise StartupError(
                f"{' and '.join(absent)} did not join within --dist-timeout ({seconds} s)"
            )

    async def _prepare(self, url: str | None) -> None:
        model = await self._client.prepare()
        if url is not None:
            self._is_serving = True
            self._recovery.begin()
        gc.freeze()  # what is loaded stays, and walking it would pause the streams
        can_chat = bool(model.text.chat_template)
        log.info("%s", summarize(self._settings, model.engine, url, can_chat=can_chat))

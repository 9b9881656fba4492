"""The launchers of one server join node 0 before their ranks start, and all stop together."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from ...ipc.errors import StartupError
from ...ipc.lifecycle import Role
from ...ipc.settings import Rendezvous
from ..shutdown import Shutdown
from ..sockets import Sockets
from ..topology import Topology
from .agreement import SharedSettings, disagreement
from .link import AllJoined, Hello, Leaving, Link, Lost, Restart, Stop

SECONDS_BETWEEN_ATTEMPTS = 0.25
SECONDS_TO_SAY_HELLO = 10

log = logging.getLogger(__name__)


@dataclass
class HeadNode:
    """Node 0, which on a single machine has nobody to wait for."""

    _topology: Topology
    _sockets: Sockets
    _shutdown: Shutdown
    _on_loss: Callable[[Role, str], None]
    _links: dict[int, Link] = field(default_factory=dict)  # by node
    _all_joined: asyncio.Event = field(default_factory=asyncio.Event)

    async def join(self, shared: SharedSettings) -> Rendezvous:
        topology, stores = self._topology, self._sockets.stores
        if self._sockets.nodes is not None:
            self._shared = shared
            where = "{} port {}".format(*self._sockets.nodes.getsockname())
            log.info("waiting for the other nodes on %s", where)
            self._server = await asyncio.start_server(self._on_connection, sock=self._sockets.nodes)
            try:
                await asyncio.wait_for(self._all_joined.wait(), topology.dist_timeout)
            except TimeoutError:
                absent = [node for node in range(1, topology.nnodes) if node not in self._links]
                raise StartupError(
                    f"{' and '.join(map(topology.describe, absent))} did not join at {where} "
                    f"within --dist-timeout ({topology.dist_timeout} s)"
                ) from None
        host, ports = stores[0].getsockname()[0], [store.getsockname()[1] for store in stores]
        for link in self._links.values():
            link.send(AllJoined(ports))
        listeners = [store.fileno() for store in stores]
        return Rendezvous(host, ports, host, topology.dist_timeout, listeners)

    def restart(self, replica: int, epoch: int) -> None:
        for link in self._links.values():
            link.send(Restart(replica, epoch))

    def leave(self, failure: BaseException | None) -> None:
        for link in self._links.values():
            link.send(Stop(None if failure is None else str(failure)))
            link.close()

    async def _on_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        link = Link(reader, writer)
        timeout = asyncio.get_running_loop().call_later(SECONDS_TO_SAY_HELLO, link.close)
        hello = await link.receive()
        timeout.cancel()
        if isinstance(hello, Hello) and self._admit(hello, link):
            await self._listen(link, hello.node)
        link.close()

    async def _listen(self, link: Link, node: int) -> None:
        name = self._topology.describe(node)
        while isinstance(message := await link.receive(), Lost | Leaving):
            if isinstance(message, Lost):
                self._on_loss(message.role, f"on node {node}, {message.how}")
            else:
                self._shutdown.on_leaving(StartupError(f"{name} was stopped"))
        if not isinstance(message, Stop):
            message = Stop(f"the connection to {name} was lost")
        self._shutdown.stop(StartupError(message.failure or f"{name} was stopped"))

    def _admit(self, hello: Hello, link: Link) -> bool:
        if self._all_joined.is_set() or hello.node in self._links:
            link.send(Stop(f"node 0 is not waiting for a --node-rank {hello.node}; is it taken?"))
        elif reason := disagreement(self._shared, hello.shared, hello.node):
            link.send(Stop(reason))
            self._shutdown.stop(StartupError(reason))
        elif 0 < hello.node < self._topology.nnodes:
            self._links[hello.node] = link
            if len(self._links) == self._topology.nnodes - 1:
                self._all_joined.set()
            return True
        return False


@dataclass
class FollowerNode:
    """Any node but 0. It runs ranks, and does as node 0 says."""

    _topology: Topology
    _shutdown: Shutdown
    _on_restart_order: Callable[[int, int], None]
    _link: Link | None = None
    _started: asyncio.Future[Rendezvous] = field(default_factory=asyncio.Future)
    _problem: str = "it did not answer"  # why it has not started yet

    async def join(self, shared: SharedSettings) -> Rendezvous:
        topology = self._topology
        assert topology.dist_init_addr is not None
        where = "{} port {}".format(*topology.dist_init_addr)
        log.info("joining node 0 at %s", where)
        self._following = asyncio.create_task(self._follow(shared, *topology.dist_init_addr))
        try:
            return await asyncio.wait_for(asyncio.shield(self._started), topology.dist_timeout)
        except TimeoutError:
            raise StartupError(
                f"{topology.describe(0)} at {where} did not start the server within "
                f"--dist-timeout ({topology.dist_timeout} s): {self._problem}"
            ) from None

    def tell(self, message: Lost | Leaving) -> bool:
        """Sends it to node 0. Returns False, having sent nothing, until all nodes have joined."""
        if self._link is not None and self._started.done():
            self._link.send(message)
        return self._started.done()

    def leave(self, failure: BaseException | None) -> None:
        if self._link is not None:
            cause = None if failure is None else f"on node {self._topology.node_rank}, {failure}"
            self._link.send(Stop(cause))
            self._link.close()

    async def _follow(self, shared: SharedSettings, host: str, port: int) -> None:
        link = self._link = await self._connect(host, port)
        self._problem = "it is still fetching the model, or waiting for another node"
        own, first = link.address("sockname"), link.address("peername")
        link.send(Hello(self._topology.node_rank, shared))
        message = await link.receive()
        if isinstance(message, AllJoined):
            seconds = self._topology.dist_timeout
            self._started.set_result(Rendezvous(first, message.store_ports, own, seconds))
            while isinstance(message := await link.receive(), Restart):
                self._on_restart_order(message.replica, message.epoch)
        if not isinstance(message, Stop):
            message = Stop(f"the connection to {self._topology.describe(0)} was lost")
        if message.failure is None:
            log.info("node 0 was stopped")
        self._shutdown.stop(None if message.failure is None else StartupError(message.failure))

    async def _connect(self, host: str, port: int) -> Link:
        """Keeps trying, since node 0 may start later, and its name may not resolve until then."""
        while True:
            try:
                return Link(*await asyncio.open_connection(host, port))
            except (OSError, UnicodeError) as error:
                self._problem = str(error)
                await asyncio.sleep(SECONDS_BETWEEN_ATTEMPTS)

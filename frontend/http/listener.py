"""Accepts connections far faster than they can be set up, so that none hides a health check."""

import asyncio
import contextlib
import selectors
import socket
from collections.abc import Callable
from functools import partial

from .connections import Connections
from .pacing import MAX_HEALTH_CHECK_BYTES, is_health_check

BACKLOG = 4096
ACCEPTS_A_TURN = 256  # of the event loop
SPARE_SHARE = 0.125  # of connections beyond the most, for /health and for refusals
SECONDS_TO_REST = 0.05  # when there is no file to spare; meanwhile clients wait in the backlog


class Listener:
    def __init__(
        self, port: socket.socket, peers: Connections, make: Callable[[], asyncio.Protocol]
    ) -> None:
        self._port, self._peers, self._make = port, peers, make
        self._loop = asyncio.get_running_loop()
        self._parked: set[socket.socket] = set()  # until the pacer gives them a turn
        self._silent = selectors.DefaultSelector()  # those of them that have yet to send
        self._setting_up: set[asyncio.Task[None]] = set()
        self._resting: asyncio.TimerHandle | None = None
        port.setblocking(False)
        port.listen(BACKLOG)
        self._loop.add_reader(self._silent.fileno(), self._find_health_checks)
        self._listen()

    def close(self) -> None:
        if self._resting:
            self._resting.cancel()
        self._loop.remove_reader(self._port.fileno())
        self._loop.remove_reader(self._silent.fileno())
        self._silent.close()
        for each in (self._port, *self._parked):
            each.close()
        self._parked.clear()

    def _listen(self) -> None:
        self._loop.add_reader(self._port.fileno(), self._accept)

    def _rest(self) -> None:
        self._loop.remove_reader(self._port.fileno())
        self._resting = self._loop.call_later(SECONDS_TO_REST, self._listen)

    def _accept(self) -> None:
        num_open = len(self._peers.open) + len(self._parked) + len(self._setting_up)
        room = int(self._peers.max_open * (1 + SPARE_SHARE)) + 1 - num_open
        if room <= 0:
            self._rest()
        for _ in range(min(room, ACCEPTS_A_TURN)):
            try:
                client, _ = self._port.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:
                self._rest()
                return
            if self._peers.pacer.take_turn():
                self._set_up(client)
            else:
                self._parked.add(client)
                self._silent.register(client, selectors.EVENT_READ, client)
                self._peers.pacer.postpone(partial(self._on_turn, client))

    def _on_turn(self, client: socket.socket) -> None:
        if client in self._parked:
            self._unpark(client)

    def _find_health_checks(self) -> None:
        for key, _ in self._silent.select(0):
            self._silent.unregister(key.data)
            with contextlib.suppress(OSError):
                flags = socket.MSG_PEEK | socket.MSG_DONTWAIT
                if is_health_check(key.data.recv(MAX_HEALTH_CHECK_BYTES, flags)):
                    self._unpark(key.data)

    def _unpark(self, client: socket.socket) -> None:
        self._parked.remove(client)
        if client.fileno() in self._silent.get_map():
            self._silent.unregister(client)
        self._set_up(client)

    def _set_up(self, client: socket.socket) -> None:
        async def set_up() -> None:
            try:
                await self._loop.connect_accepted_socket(self._make, client)
            except OSError:  # it has left already
                client.close()

        self._setting_up.add(task := self._loop.create_task(set_up()))
        task.add_done_callback(self._setting_up.discard)

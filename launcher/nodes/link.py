"""A TCP connection between two launchers, which carries one JSON message a line."""

import asyncio
import socket

from msgspec import DecodeError, Struct, json

from ...ipc.lifecycle import Role
from .agreement import SharedSettings

# A machine that loses power closes nothing, so the kernel probes it and gives up after 20 s.
KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 20_000}


class Hello(Struct, tag=True):
    """To node 0: a node asks to join."""

    node: int
    shared: SharedSettings


class AllJoined(Struct, tag=True):
    """From node 0: every node has joined, and their settings agree."""

    store_ports: list[int]


class Lost(Struct, tag=True):
    """To node 0: a rank has died, or cannot start."""

    role: Role
    how: str


class Restart(Struct, tag=True):
    """From node 0: restart your ranks of this replica, as it has restarted its own."""

    replica: int
    epoch: int


class Leaving(Struct, tag=True):
    """To node 0: this node got SIGTERM, and stays until the server has drained."""


class Stop(Struct, tag=True):
    failure: str | None  # None: the operator asked for it


Message = Hello | AllJoined | Lost | Restart | Leaving | Stop


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in KEEPALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def address(self, end: str) -> str:
        """The IP address of this end ("sockname") or of the other ("peername")."""
        return str(self._writer.get_extra_info(end)[0])

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.encode(message) + b"\n")

    async def receive(self) -> Message | None:
        """Returns None if the other end has gone, or is not a launcher."""
        try:
            message: Message = json.decode(await self._reader.readline(), type=Message)
        except (OSError, ValueError, DecodeError):
            return None
        return message

    def close(self) -> None:
        self._writer.close()

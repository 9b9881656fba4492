"""Drops clients that dawdle over their headers or stop reading, and refuses one too many."""

import asyncio
import contextlib
import fcntl
import logging
import socket
import struct
import termios
from functools import partial
from typing import Any, NoReturn, cast

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from ..errors import ApiError
from ..limits import MAX_IDLE_SECONDS
from .garbage import space_full_collections
from .pacing import Pacer, is_health_check
from .tenants import HEALTH_PATHS

LOOKS_A_TIMEOUT = 8

_TOO_SLOW = b"HTTP/1.1 408 Request Timeout\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
_RESET = struct.pack("ii", 1, 0)  # SO_LINGER for no time, so that the kernel frees its buffer too


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A malformed request is not: its sender gets a 400."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


log = logging.getLogger("aiohttp.server")
log.addFilter(_is_our_fault)


class Connections:
    """One task looks at them all, so neither a request nor a token touches a timer.

    Time is counted in looks, so a pause of our own is held against no client.
    """

    def __init__(self, timeout: float, max_open: int) -> None:
        self.timeout = timeout
        self.max_open = max_open
        self.open: set[Connection] = set()
        self.idle: dict[Connection, None] = {}  # since a reply; the longest idle comes first
        self.pacer = Pacer()

    def admit(self, connection: "Connection") -> bool:
        """Whether there is room for it. An idle connection gives way."""
        is_full = len(self.open) >= self.max_open
        self.open.add(connection)
        if is_full and (oldest := next(iter(self.idle), None)):
            del self.idle[oldest]
            oldest.force_close()
            return True
        return not is_full

    async def watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(self.timeout / LOOKS_A_TIMEOUT)
            for connection in list(self.open):
                connection.look()


class Connection(web.RequestHandler):
    def __init__(self, server: web.Server, peers: Connections) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=MAX_IDLE_SECONDS,
            access_log=None,  # type: ignore[arg-type]
            logger=log,
        )
        self._peers = peers
        self._is_one_too_many = False
        self._is_between_requests = True
        self._has_part_of_a_request = False
        self._awaits_headers = True
        self._looks_at_headers = self._looks_at_unsent = 0
        self._num_unsent = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # aiohttp lets go of a transport that it closes, which stays open until all is sent.
        self._wire = cast(asyncio.Transport, transport)
        self._is_one_too_many = not self._peers.admit(self)
        super().connection_made(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._peers.open.discard(self)
        self._peers.idle.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if data and self._is_between_requests and not self._has_part_of_a_request:
            self._peers.idle.pop(self, None)
            self._awaits_headers = self._has_part_of_a_request = True
            if not (is_health_check(data) or self._peers.pacer.take_turn()):
                self._awaits_headers = False  # the wait is not the client's fault
                self._wire.pause_reading()
                self._peers.pacer.postpone(partial(self._begin, data))
                return
        super().data_received(data)

    def resume_writing(self) -> None:
        self._looks_at_unsent = 0
        super().resume_writing()

    def on_request(self, request: web.Request) -> None:
        self._is_between_requests = self._awaits_headers = self._has_part_of_a_request = False
        self._looks_at_headers = 0
        self._peers.idle.pop(self, None)  # it may have come before the last reply had ended
        space_full_collections(len(self._peers.open) - len(self._peers.idle))
        if self._is_one_too_many and request.path not in HEALTH_PATHS:
            problem = f"it has {self._peers.max_open} connections, which is the most"
            raise ApiError.busy(503, problem, "too_many_connections")

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> Any:
        is_unread = not request.content.is_eof()
        if is_unread or self._is_one_too_many:
            resp.force_close()
        if is_unread and "Content-Encoding" in request.headers:
            self.close()  # the rest is still taken off the wire, but no longer decompressed
        outcome = await super().finish_response(request, resp, start_time)
        self._is_between_requests = resp.keep_alive is True
        if self._is_between_requests and self.transport is not None:
            self._peers.idle[self] = None
        return outcome

    def look(self) -> None:
        num_unsent = self._count_unsent()
        is_stuck = num_unsent >= max(self._num_unsent, 1)
        self._num_unsent = num_unsent
        self._looks_at_unsent = self._looks_at_unsent + 1 if is_stuck else 0
        self._looks_at_headers += self._awaits_headers
        if self._looks_at_unsent > LOOKS_A_TIMEOUT:
            self._reset()
        elif self._looks_at_headers > LOOKS_A_TIMEOUT:
            if self._has_part_of_a_request and not self._wire.is_closing():
                self._wire.write(_TOO_SLOW)
            self.force_close()

    def _begin(self, data: bytes) -> None:
        if not self._wire.is_closing():
            # Not if these bytes turned out to be the body of a request that was pipelined.
            self._awaits_headers = self._is_between_requests
            self._wire.resume_reading()
            super().data_received(data)

    def _count_unsent(self) -> int:
        """With the kernel's bytes, since it takes more of ours only once a megabyte is read."""
        if count := self._wire.get_write_buffer_size():
            with contextlib.suppress(OSError):  # only Linux tells
                wire = self._wire.get_extra_info("socket")
                count += struct.unpack("i", fcntl.ioctl(wire, termios.TIOCOUTQ, bytes(4)))[0]
        return count

    def _reset(self) -> None:
        with contextlib.suppress(OSError):
            wire = self._wire.get_extra_info("socket")
            wire.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
        self._wire.abort()


@web.middleware
async def tell_connection(request: web.Request, handler: Handler) -> web.StreamResponse:
    if isinstance(request.protocol, Connection):
        request.protocol.on_request(request)
    return await handler(request)

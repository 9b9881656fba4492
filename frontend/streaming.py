"""Server-sent events that never go silent, for every API."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web
from msgspec import Struct, json

from .errors import ApiError
from .stats.record import record_of
from .wire import convert

PING = b":\n\n"
MAX_PING_INTERVAL = 2**31 - 1
PING_TICK = 0.1  # seconds; pings wait for the next tick, so that many share one wake-up
PING_INTERVAL = web.AppKey("ping interval", int)

_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Delivery(Struct):
    """The fields that say how a reply is sent. All but `stream` mean nothing to a buffered one."""

    stream: bool = False
    sse_ping_interval: int | None = None  # None leaves it to the server
    return_progress: bool = False
    timings_per_token: bool = False

    @property
    def reports_progress(self) -> bool:
        return self.stream and self.return_progress


def parse_delivery(fields: dict[str, Any]) -> Delivery:
    interval = fields.get("sse_ping_interval", 0)
    if type(interval) is not int or not -1 <= interval <= MAX_PING_INTERVAL:
        problem = f"it must be an integer from -1 to {MAX_PING_INTERVAL}; -1 and 0 are off"
        raise ApiError.invalid("sse_ping_interval", problem)
    return convert(fields, Delivery)


def frame(data: object) -> bytes:
    return b"data: %b\n\n" % json.encode(data)


class EventStream:
    """A write only notes its time, so a busy stream costs one timer an interval."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self._request = request
        self._written_at = time.monotonic()
        self._is_over = False

    async def write(self, data: bytes) -> None:
        """Whole events only, since a ping may come between any two writes."""
        if data:
            self._written_at = time.monotonic()
            await self.response.write(data)

    async def finish(self, data: bytes) -> None:
        self._is_over = True
        await self.response.write_eof(data)

    async def ping_every(self, seconds: int) -> None:
        with contextlib.suppress(ConnectionError):
            while not self._is_over and (transport := self._request.transport):
                now, due = time.monotonic(), self._written_at + seconds
                if now < due:
                    await asyncio.sleep(due - now + -due % PING_TICK)
                elif transport.get_write_buffer_size():  # the client has yet to read what it has
                    self._written_at = now
                else:
                    await self.write(PING)


@contextlib.asynccontextmanager
async def event_stream(request: web.Request, delivery: Delivery) -> AsyncIterator[EventStream]:
    """Sends the headers, then pings. Writing to a client that has left ends the block quietly."""
    record_of(request).stream = True
    stream = EventStream(request)
    with contextlib.suppress(ConnectionError):
        await stream.response.prepare(request)
    seconds = delivery.sse_ping_interval
    if seconds is None:
        seconds = request.app[PING_INTERVAL]
    with contextlib.ExitStack() as stack:
        if seconds > 0:
            stack.callback(asyncio.create_task(stream.ping_every(seconds)).cancel)
        with contextlib.suppress(ConnectionError):
            yield stream

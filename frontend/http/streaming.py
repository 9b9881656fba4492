"""Server-sent events that never go silent, for every API."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator

from aiohttp import web
from msgspec import Struct, json

from ..errors import ApiError
from .holding import take_eviction
from .pieces import WRITE_BYTES, json_pieces, take_write
from .record import RECORD
from .wire import Json, convert

PING = b":\n\n"
MAX_PING_INTERVAL = 2**31 - 1
PING_TICK = 0.1  # seconds between two looks at the streams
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


def parse_delivery(fields: Json) -> Delivery:
    interval = fields.get("sse_ping_interval", 0)
    if type(interval) is not int or not -1 <= interval <= MAX_PING_INTERVAL:
        problem = f"it must be an integer from -1 to {MAX_PING_INTERVAL}; -1 and 0 are off"
        raise ApiError.invalid("sse_ping_interval", problem)
    return convert(fields, Delivery)


def frame(data: object) -> bytes:
    return b"data: %b\n\n" % json.encode(data)


def frame_pieces(data: object) -> Iterator[bytes]:
    """A frame that may be long. See `json_pieces`."""
    yield b"data: "
    yield from json_pieces(data)
    yield b"\n\n"


class EventStream:
    """A write only notes its time, so tokens touch no timer."""

    def __init__(self, request: web.Request, ping_interval: int, ping: bytes = PING) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self.ping_due = time.monotonic() + ping_interval
        self._request = request
        self._ping_interval = ping_interval
        self._ping = ping

    async def write(self, data: bytes) -> None:
        """Whole events only, since a ping may come between any two writes."""
        if data:
            self.ping_due = time.monotonic() + self._ping_interval
            await self.response.write(data)

    async def write_pieces(self, pieces: Iterator[bytes]) -> None:
        """Whole events in all. They are rendered no faster than the client reads them."""
        data = take_write(pieces)
        while len(data) >= WRITE_BYTES:
            self.ping_due = math.inf
            await self.response.write(data)
            await asyncio.sleep(0)
            data = take_write(pieces)
        if data or self.ping_due == math.inf:
            self.ping_due = time.monotonic() + self._ping_interval
            await self.response.write(data)

    @property
    def can_interject(self) -> bool:
        """Whether an event can be written now without a wait, and not within another."""
        transport = self._request.transport
        if not transport or transport.is_closing() or self.ping_due == math.inf:
            return False
        return not transport.get_write_buffer_size()

    async def finish(self, data: bytes) -> None:
        _PINGER.remove(self)
        await self.response.write_eof(data)

    async def ping(self) -> None:
        """It never waits: a client that has yet to read what it was sent needs no ping."""
        if self.can_interject:
            await self.write(self._ping)


class Pinger:
    """One task for all streams costs far less than a timer for each. It ends with the last."""

    def __init__(self) -> None:
        self._streams: set[EventStream] = set()
        self._task: asyncio.Task[None] | None = None

    def add(self, stream: EventStream) -> None:
        self._streams.add(stream)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    def remove(self, stream: EventStream) -> None:
        self._streams.discard(stream)

    async def _run(self) -> None:
        while self._streams:
            await asyncio.sleep(PING_TICK)
            now = time.monotonic()
            for stream in [each for each in self._streams if each.ping_due <= now]:
                try:
                    await stream.ping()
                except ConnectionError:
                    self.remove(stream)


_PINGER = Pinger()


@contextlib.asynccontextmanager
async def event_stream(
    request: web.Request,
    delivery: Delivery,
    last_words: Callable[[ApiError], bytes],
    ping: bytes = PING,
) -> AsyncIterator[EventStream]:
    """Sends the headers, then pings. Writing to a client that has left ends the block quietly.

    An eviction or any other error ends the stream with the events that `last_words` makes of it.
    """
    request[RECORD].stream = True
    interval = delivery.sse_ping_interval
    if interval is None:
        interval = request.app[PING_INTERVAL]
    stream = EventStream(request, interval, ping)

    async def end_with(error: ApiError) -> None:
        request[RECORD].fail(error)
        with contextlib.suppress(ConnectionError):
            await stream.finish(last_words(error))

    with contextlib.suppress(ConnectionError):
        await stream.response.prepare(request)
    if interval > 0:
        _PINGER.add(stream)
    try:
        yield stream
    except ConnectionError:
        pass
    except asyncio.CancelledError:
        if not (stream.can_interject and (eviction := take_eviction(request))):
            raise
        await end_with(eviction)
    except Exception as cause:
        await end_with(cause.copy() if isinstance(cause, ApiError) else ApiError.unexpected(cause))
    finally:
        _PINGER.remove(stream)

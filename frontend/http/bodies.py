"""Receives request bodies, within the limits of size and pace."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.typedefs import Handler

from ..errors import ApiError
from ..limits import MAX_BODY_BYTES, MAX_HELD_BODY_BYTES, MIN_BYTES_A_TIMEOUT, SMALL_BODY_BYTES
from .json_shape import JsonShape

PIECE_BYTES = 2**18  # about what the event loop can look through in a millisecond


@dataclass(slots=True)
class Body:
    data: bytearray = field(default_factory=bytearray)
    shape: JsonShape = field(default_factory=JsonShape)
    num_held_bytes: int = 0  # what is made of `data` lives until the request ends


@dataclass(slots=True)
class _BodyLimits:
    timeout: float
    num_held_bytes: int = 0


_BODY = web.RequestKey("body", Body)
_LIMITS = web.AppKey("body limits", _BodyLimits)


def limit_bodies(app: web.Application, timeout: float) -> None:
    app[_LIMITS] = _BodyLimits(timeout)
    app.middlewares.append(_release)


async def read_pieces(request: web.Request, max_bytes: int, advice: str) -> AsyncIterator[bytes]:
    """Yields the decompressed body. Only time spent waiting for the client counts as slowness."""
    too_large = f"The body is larger than {max_bytes} bytes{advice}."
    if (request.content_length or 0) > max_bytes:
        raise ApiError(413, too_large)
    loop, timeout = asyncio.get_running_loop(), request.app[_LIMITS].timeout
    seconds_left, bytes_due = timeout, MIN_BYTES_A_TIMEOUT
    while not request.content.at_eof():
        began = loop.time()
        try:
            async with asyncio.timeout(seconds_left):
                piece = await request.content.read(PIECE_BYTES)
        except TimeoutError:
            problem = f"under {MIN_BYTES_A_TIMEOUT} bytes of it came in {timeout:g} s"
            raise ApiError(408, f"The body is too slow: {problem}.") from None
        except (web.RequestPayloadError, ConnectionError):
            raise ApiError(400, "The body is not encoded as its headers say.") from None
        if (max_bytes := max_bytes - len(piece)) < 0:
            raise ApiError(413, too_large)
        seconds_left -= loop.time() - began
        if (bytes_due := bytes_due - len(piece)) <= 0:
            seconds_left, bytes_due = timeout, MIN_BYTES_A_TIMEOUT
        yield piece
        if not request.content.at_eof():
            await asyncio.sleep(0)  # a compressed body can go on and on without a wait


async def read_body(request: web.Request) -> Body:
    """Reads a JSON body whole. A second call returns the same `Body`."""
    if _BODY in request:
        return request[_BODY]
    request[_BODY] = body = Body()
    limits = request.app[_LIMITS]
    async for piece in read_pieces(request, MAX_BODY_BYTES, ""):
        body.shape.feed(piece)
        body.data += piece
        body.num_held_bytes += len(piece)
        limits.num_held_bytes += len(piece)
        if body.num_held_bytes > SMALL_BODY_BYTES and limits.num_held_bytes > MAX_HELD_BODY_BYTES:
            problem = f"open requests have brought over {MAX_HELD_BODY_BYTES} bytes"
            raise ApiError.busy(429, problem, "queue_full")
    return body


@web.middleware
async def _release(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    finally:
        if body := request.pop(_BODY, None):
            request.app[_LIMITS].num_held_bytes -= body.num_held_bytes
            body.data.clear()  # an error's traceback may keep it until a garbage collection

"""Encodes and sends a reply of any size piece by piece, so that nobody else waits for it."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from aiohttp import web
from msgspec import Raw, json

WRITE_BYTES = 2**17  # about what the event loop renders in a few milliseconds
MAX_EAGER_ITEMS = 4
MAX_ITEMS_A_PIECE = 64

Item = TypeVar("Item")

_GAP = b"\0"  # which JSON never has


def lazily(render: Callable[[Item], object], items: Sequence[Item]) -> object:
    """An array for `json_pieces`, whose items are rendered only as they are sent."""
    return map(render, items) if len(items) > MAX_EAGER_ITEMS else list(map(render, items))


def json_pieces(body: object) -> Iterator[bytes]:
    """Any iterator in `body` stands for an array."""
    arrays: list[Iterator[object]] = []

    def postpone(array: Iterator[object]) -> Raw:
        arrays.append(array)
        return Raw(_GAP)

    head, *tails = json.encode(body, enc_hook=postpone).split(_GAP)
    yield head
    for array, tail in zip(arrays, tails, strict=True):
        yield from _array_pieces(array)
        yield tail


def _array_pieces(array: Iterator[object]) -> Iterator[bytes]:
    """Takes more items at a time for as long as they are small."""
    count, opening = 1, b"["
    while items := list(islice(array, count)):
        pieces = json_pieces(items)
        last = opening + next(pieces)[1:]
        size = len(last)
        for piece in pieces:
            yield last
            last = piece
            size += len(piece)
        yield last[:-1]
        count = min(2 * count, MAX_ITEMS_A_PIECE) if size < WRITE_BYTES // 8 else 1
        opening = b","
    yield b"[]" if opening == b"[" else b"]"


def take_write(pieces: Iterator[bytes]) -> bytes:
    """The next pieces, joined. If that is less than `WRITE_BYTES`, they were the last."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece)) >= WRITE_BYTES:
            break
    return b"".join(taken)


async def send_json(request: web.Request, body: object) -> web.StreamResponse:
    """A long reply is chunked, and rendered no faster than the client reads it."""
    pieces = json_pieces(body)
    if len(data := take_write(pieces)) < WRITE_BYTES:
        return web.Response(body=data, content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        while len(data) >= WRITE_BYTES:
            await response.write(data)
            await asyncio.sleep(0)
            data = take_write(pieces)
        await response.write_eof(data)
    return response

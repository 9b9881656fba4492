"""Streams KV files between clients and the folder in which the schedulers read and write them."""

import asyncio
import contextlib
import os
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

from aiohttp import web

from ...ipc.storage import FileThreads, create
from ..client.calls import uninterrupted
from ..errors import ApiError
from .bodies import read_pieces
from .tenants import Tenant

CHUNK_BYTES = 2**20
MAX_FILES_PER_TENANT = 2  # at once, which bounds the space that they take


Result = TypeVar("Result")

_threads = FileThreads(8, "work on a KV file or a slot file")


def on_disk(work: Callable[..., Result], *arguments: object) -> asyncio.Future[Result]:
    """Does file work on a thread. It raises `OSError` if the disk hangs."""
    return asyncio.wrap_future(_threads.submit(work, *arguments))


class Transfers:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._turns: defaultdict[Tenant, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(MAX_FILES_PER_TENANT)
        )

    def clear(self) -> None:
        """Delete what a server that was killed has left."""
        for path in self._folder.glob("stoker-*.part*"):
            _delete(path)

    @contextlib.asynccontextmanager
    async def file(self, tenant: Tenant, to_send: bool = False) -> AsyncIterator[Path]:
        """The path for a new file, which is deleted when the block ends, or by `send_file`."""
        async with self._turns[tenant]:
            path = self._folder / f"stoker-{secrets.token_hex(16)}.part"
            is_sent = False
            try:
                await on_disk(lambda: self._folder.mkdir(0o700, parents=True, exist_ok=True))
                yield path
                is_sent = to_send
            except OSError as error:
                message = f"The server cannot hold the file: {error.strerror}."
                raise ApiError(507, message, code="no_room") from None
            finally:
                if not is_sent:
                    with contextlib.suppress(OSError):
                        await asyncio.shield(on_disk(_delete, path))


async def receive_file(http: web.Request, path: Path, max_bytes: int) -> None:
    # To its end, or a client that left could have the file appear after its deletion.
    file = await uninterrupted(on_disk(create, path))
    try:
        async for piece in read_pieces(http, max_bytes, ", which no prompt that fits needs"):
            await on_disk(file.write, piece)
        await on_disk(file.flush)
    finally:
        _threads.submit(file.close)


async def send_file(http: web.Request, path: Path) -> web.StreamResponse:
    """And deletes it. No wait follows the last byte, in which the client could seem to give up."""
    file, size = await on_disk(_take, path)
    response = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
    try:
        response.content_length = size
        await response.prepare(http)
        for _ in range(0, size, CHUNK_BYTES):
            await response.write(await on_disk(file.read, CHUNK_BYTES))
    except OSError:  # too late for a status: the client sees that bytes are missing
        if http.transport is not None:
            http.transport.abort()
    finally:
        _threads.submit(file.close)
    return response


def _take(path: Path) -> tuple[BinaryIO, int]:
    """Deletes it at once, while it is open; closing is what takes time."""
    file = path.open("rb")
    _delete(path)
    return file, os.fstat(file.fileno()).st_size


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()

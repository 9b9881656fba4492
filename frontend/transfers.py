"""Streams KV files between clients and the folder in which the schedulers read and write them."""

import asyncio
import contextlib
import os
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web

from .errors import ApiError
from .tenants import Tenant

CHUNK_BYTES = 2**20
MAX_FILES_PER_TENANT = 2  # at once, which bounds the space that they take
MAX_SILENT_SECONDS = 60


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
    async def file(self, tenant: Tenant) -> AsyncIterator[Path]:
        """The path for a new file, which is deleted when the block ends."""
        async with self._turns[tenant]:
            path = self._folder / f"stoker-{secrets.token_hex(16)}.part"
            try:
                await asyncio.to_thread(self._folder.mkdir, 0o700, parents=True, exist_ok=True)
                yield path
            except OSError as error:
                message = f"The server cannot hold the file: {error.strerror}."
                raise ApiError(507, message, code="no_room") from None
            finally:
                await asyncio.shield(asyncio.to_thread(_delete, path))


async def receive_file(http: web.Request, path: Path, max_bytes: int) -> None:
    too_large = ApiError(
        413, f"The file is larger than {max_bytes} bytes, which no prompt that fits needs."
    )
    if (http.content_length or 0) > max_bytes:
        raise too_large
    # Not on a thread, where a client that left could have the file appear after its deletion.
    with path.open("xb") as file:
        while chunk := await _read_chunk(http):
            if (max_bytes := max_bytes - len(chunk)) < 0:
                raise too_large
            await asyncio.to_thread(file.write, chunk)


async def send_file(http: web.Request, path: Path) -> web.StreamResponse:
    with path.open("rb") as file:
        response = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
        response.content_length = os.fstat(file.fileno()).st_size
        try:
            await response.prepare(http)
            while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
                async with asyncio.timeout(MAX_SILENT_SECONDS):
                    await response.write(chunk)
        except OSError:  # too late for a status: the client sees that bytes are missing
            if http.transport is not None:
                http.transport.abort()
    return response


async def _read_chunk(http: web.Request) -> bytes:
    try:
        async with asyncio.timeout(MAX_SILENT_SECONDS):
            return await http.content.read(CHUNK_BYTES)
    except TimeoutError:
        raise ApiError(408, f"No more of the file came for {MAX_SILENT_SECONDS} s.") from None
    except (web.RequestPayloadError, ConnectionError):
        raise ApiError(400, "The body is not encoded as its headers say.") from None


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()

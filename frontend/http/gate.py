"""Counts the requests under way, so that a server which takes no more can wait for them."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler

from ..errors import ApiError

READING = ("GET", "HEAD", "OPTIONS")  # still served, so that a drain can be watched


class DrainGate:
    def __init__(self) -> None:
        self.num_open = 0
        self._is_shut = False
        self._empty = asyncio.Event()

    def check(self) -> None:
        if self._is_shut:
            message = "The server is shutting down, and takes no new requests."
            raise ApiError(503, message, code="draining")

    async def drain(self) -> None:
        """Refuse new work from now on, and return when the last open request has ended."""
        self._is_shut = True
        if self.num_open:
            await self._empty.wait()

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method not in READING:
            self.check()
        self.num_open += 1
        try:
            return await handler(request)
        finally:
            self.num_open -= 1
            if self._is_shut and not self.num_open:
                self._empty.set()

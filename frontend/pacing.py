"""Lets a burst of requests in a few at a time, so that /health and the streams get their turns."""

import asyncio
from collections import deque

from aiohttp import web
from aiohttp.typedefs import Handler

from .tenants import HEALTH_PATHS

REQUESTS_A_TURN = 4  # of the event loop


class Pacer:
    """A request that comes alone goes straight through."""

    def __init__(self) -> None:
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._num_let_in = 0  # in this turn

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in HEALTH_PATHS:
            loop = asyncio.get_running_loop()
            if not self._num_let_in:
                loop.call_soon(self._next_turn)
            if self._num_let_in < REQUESTS_A_TURN and not self._waiting:
                self._num_let_in += 1
            else:
                self._waiting.append(turn := loop.create_future())
                await turn
        return await handler(request)

    def _next_turn(self) -> None:
        self._num_let_in = 0
        while self._waiting and self._num_let_in < REQUESTS_A_TURN:
            if not (turn := self._waiting.popleft()).cancelled():
                turn.set_result(None)
                self._num_let_in += 1
        if self._num_let_in:
            asyncio.get_running_loop().call_soon(self._next_turn)

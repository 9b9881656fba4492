"""Refuses a request at once when too many already wait for the model."""

from functools import wraps

from aiohttp import web
from aiohttp.typedefs import Handler

from ..client.client import EngineClient
from ..errors import ApiError
from .bodies import read_body


class RequestQueue:
    """A request counts from when its body has arrived, so a slow sender takes nobody's place."""

    def __init__(self, client: EngineClient, max_running: int, max_queued: int) -> None:
        self._client = client
        self._max_running = max_running  # over all replicas
        self._max_queued = max_queued
        self._num_open = 0

    def enter(self) -> None:
        if self._num_open >= self._max_running + self._max_queued or self._is_backed_up():
            problem = f"its queue is full (--max-queued-requests is {self._max_queued})"
            raise ApiError.busy(429, problem, "queue_full")
        self._num_open += 1

    def leave(self) -> None:
        self._num_open -= 1

    def _is_backed_up(self) -> bool:
        """Fewer than the most may be running, for want of KV or since some have many choices."""
        num_requests = self._num_open - self._client.num_launched_requests
        return min(self._client.num_waiting_sequences, num_requests) >= max(self._max_queued, 1)


QUEUE = web.AppKey("queue", RequestQueue)


def queued(handler: Handler) -> Handler:
    """Wraps the handler of a route that generates, so that it takes a place in the queue."""

    @wraps(handler)
    async def take_place(request: web.Request) -> web.StreamResponse:
        queue = request.app[QUEUE]
        await read_body(request)
        queue.enter()
        try:
            return await handler(request)
        finally:
            queue.leave()

    return take_place

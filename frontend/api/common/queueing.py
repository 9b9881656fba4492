"""Refuses a request at once when too many already wait for the model."""

from functools import wraps

from aiohttp import web
from aiohttp.typedefs import Handler

from ...errors import ApiError
from ...http.bodies import read_body
from ...stats.record import Record, record_of
from ...stats.tracker import Tracker


class RequestQueue:
    """A request counts from when its body has arrived, so a slow sender takes nobody's place."""

    def __init__(self, tracker: Tracker, max_running: int, max_queued: int) -> None:
        self._tracker = tracker
        self._max_running = max_running  # over all replicas
        self._max_queued = max_queued
        self._num_open = 0

    def enter(self, record: Record) -> None:
        if self._num_open >= self._max_running + self._max_queued or self._is_backed_up():
            problem = f"its queue is full (--max-queued-requests is {self._max_queued})"
            raise ApiError.busy(429, problem, "queue_full")
        self._num_open += 1
        self._tracker.waiting.add(record)

    def leave(self, record: Record) -> None:
        self._num_open -= 1
        self._tracker.waiting.discard(record)

    def _is_backed_up(self) -> bool:
        """Fewer than the most may be running, for want of KV or since some have many choices."""
        enough = max(self._max_queued, 1)
        num_waiting = sum(replica.status.num_waiting for replica in self._tracker.replicas)
        return min(num_waiting + self._tracker.num_held, len(self._tracker.waiting)) >= enough


QUEUE = web.AppKey("queue", RequestQueue)


def queued(handler: Handler) -> Handler:
    """For the routes that generate."""

    @wraps(handler)
    async def take_place(request: web.Request) -> web.StreamResponse:
        queue, record = request.app[QUEUE], record_of(request)
        await read_body(request)
        queue.enter(record)
        try:
            return await handler(request)
        finally:
            queue.leave(record)

    return take_place

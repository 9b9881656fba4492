"""Refuses a request at once when too many already wait for the model."""

from functools import wraps

from aiohttp import web
from aiohttp.typedefs import Handler

from .bodies import read_body
from .errors import ApiError
from .stats.record import Record, record_of
from .stats.tracker import Tracker


class RequestQueue:
    """A request counts from when its body has arrived, so a slow sender takes nobody's place."""

    def __init__(self, tracker: Tracker, max_running: int, max_queued: int) -> None:
        self._tracker = tracker
        self._max_running = max_running  # over all replicas
        self._max_queued = max_queued
        self.open: set[Record] = set()

    def check_room(self) -> None:
        if len(self.open) >= self._max_running + self._max_queued or self._is_backed_up():
            problem = f"its queue is full (--max-queued-requests is {self._max_queued})"
            raise ApiError.busy(429, problem, "queue_full")

    def _is_backed_up(self) -> bool:
        """Fewer than the most may be running, for want of KV or since some have many choices."""
        enough = max(self._max_queued, 1)
        num_waiting = sum(replica.status.num_waiting for replica in self._tracker.replicas)
        if num_waiting + self._tracker.num_held < enough:
            return False
        return sum(map(_is_waiting, self.open)) >= enough


QUEUE = web.AppKey("queue", RequestQueue)


def queued(handler: Handler) -> Handler:
    """For the routes that generate."""

    @wraps(handler)
    async def take_place(request: web.Request) -> web.StreamResponse:
        queue, record = request.app[QUEUE], record_of(request)
        await read_body(request)
        queue.check_room()
        queue.open.add(record)
        try:
            return await handler(request)
        finally:
            queue.open.remove(record)

    return take_place


def _is_waiting(record: Record) -> bool:
    return record.outcome is None and all(each.launched_at is None for each in record.timelines)

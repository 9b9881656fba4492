"""Refuses a request at once when too many already wait for the model."""

from dataclasses import dataclass
from functools import wraps

from aiohttp import web
from aiohttp.typedefs import Handler

from ..client.schedulers import Schedulers
from ..errors import ApiError
from .bodies import read_body


@dataclass
class RequestQueue:
    """A request counts from when its body has arrived, so a slow sender takes nobody's place."""

    schedulers: Schedulers
    max_running: int  # over all replicas
    max_queued: int
    num_open: int = 0

    def check_room(self) -> None:
        # Fewer than the most may be running, for want of KV or since some have many choices.
        num_queued = min(self.schedulers.num_waiting, self.num_open - len(self.schedulers.started))
        is_backed_up = num_queued >= max(self.max_queued, 1)
        if is_backed_up or self.num_open >= self.max_running + self.max_queued:
            problem = f"its queue is full (--max-queued-requests is {self.max_queued})"
            raise ApiError.busy(429, problem, "queue_full")


QUEUE = web.AppKey("queue", RequestQueue)


def queued(handler: Handler) -> Handler:
    """Wraps the handler of a route that generates, so that it takes a place in the queue."""

    @wraps(handler)
    async def take_place(request: web.Request) -> web.StreamResponse:
        queue = request.app[QUEUE]
        await read_body(request)
        queue.check_room()
        queue.num_open += 1
        try:
            return await handler(request)
        finally:
            queue.num_open -= 1

    return take_place

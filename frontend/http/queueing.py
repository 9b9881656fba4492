"""Refuses a request at once when too many already wait for the model."""

from dataclasses import dataclass, field
from functools import wraps

from aiohttp import web
from aiohttp.typedefs import Handler

from ..client.schedulers import Schedulers
from ..errors import ApiError
from ..rooms import Holder, Room
from .bodies import read_body
from .holding import ACCOUNT


@dataclass
class RequestQueue:
    """A request counts from when its body has arrived, so a slow sender takes nobody's place."""

    schedulers: Schedulers
    max_running: int  # over all replicas
    max_queued: int
    _open: Room = field(default_factory=Room)

    def enter(self, holder: Holder) -> None:
        num_open, max_open = self._open.shares.total, self.max_running + self.max_queued
        # Fewer than the most may be running, for want of KV or since some have many choices.
        num_queued = min(self.schedulers.num_waiting, num_open - len(self.schedulers.started))
        if num_queued >= max(self.max_queued, 1) or num_open >= max_open:
            heaviest = self._open.shares.who_gives_way(holder.tenant, 1)
            if heaviest is None:
                raise self._full()
            # A reply that has begun is not broken off: a scheduler pauses it for the newcomer.
            if newest := self._newest_waiting(heaviest):
                newest.evict(self._full())
            elif num_open >= max_open + self.max_running:
                raise self._full()
        self._open.add(holder, 1)

    def _newest_waiting(self, tenant: str) -> Holder | None:
        started = {each.account.holder for each in self.schedulers.started if each.account}
        return next((h for h in reversed(self._open.holders(tenant)) if h not in started), None)

    def _full(self) -> ApiError:
        problem = f"its queue is full (--max-queued-requests is {self.max_queued})"
        return ApiError.busy(429, problem, "queue_full")


QUEUE = web.AppKey("queue", RequestQueue)


def queued(handler: Handler) -> Handler:
    """Wraps the handler of a route that generates, so that it takes a place in the queue."""

    @wraps(handler)
    async def take_place(request: web.Request) -> web.StreamResponse:
        await read_body(request)
        request.app[QUEUE].enter(request[ACCOUNT].holder)
        return await handler(request)

    return take_place

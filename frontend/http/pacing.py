"""Keeps a burst of requests from holding up /health and the open streams."""

import asyncio
import gc
from collections.abc import Callable

from ...fairness.turns import FairQueue
from .tenants import HEALTH_PATHS

STARTS_PER_TURN = 2  # of the event loop
REQUESTS_PER_YOUNG_COLLECTION = 4

_USUAL_THRESHOLDS = gc.get_threshold()
_HEALTH_CHECKS = tuple(
    f"{method} {path}".encode() for method in ("GET", "HEAD") for path in HEALTH_PATHS
)


def is_health_check(first_bytes: bytes) -> bool:
    """Looks at raw bytes, since parsing thousands of requests first would take too long."""
    return first_bytes.startswith(_HEALTH_CHECKS)


def defer_full_gc(num_requests: int) -> None:
    """Makes Python's full garbage collections rarer, the more requests are open.

    One walks them all. With Python's thresholds, every burst of 2,000 connections met one, which
    held up /health and the streams for 35 to 60 ms of CPU time; with these, none did.
    """
    young, middle, full = _USUAL_THRESHOLDS
    gc.set_threshold(young, middle, full + num_requests // REQUESTS_PER_YOUNG_COLLECTION)


class Pacer:
    """Starts a few connections or requests in each turn of the event loop, and queues the rest.

    Tenants take turns in that queue, with None for whoever has shown no key.
    In a burst of 2,000 connections, /health waits for about 20 ms of the frontend's CPU time.
    Without pacing it waited for 600 to 1,000 ms.
    """

    def __init__(self) -> None:
        self._waiting: FairQueue[str | None, Callable[[], None]] = FairQueue()
        self._num_started = 0  # in this turn

    def take_turn(self) -> bool:
        """Returns whether one more may start now. Outside a burst it always may."""
        if self._waiting or self._num_started >= STARTS_PER_TURN:
            return False
        if not self._num_started:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._num_started += 1
        return True

    def postpone(self, start: Callable[[], None], tenant: str | None) -> None:
        """Calls `start` in a later turn. For use after `take_turn` has returned False."""
        self._waiting.add(tenant, start)

    def _next_turn(self) -> None:
        loop = asyncio.get_running_loop()
        self._num_started = 0
        while self._waiting and self._num_started < STARTS_PER_TURN:
            loop.call_soon(self._waiting.pop(1)[1])
            self._num_started += 1
        if self._num_started:
            loop.call_soon(self._next_turn)

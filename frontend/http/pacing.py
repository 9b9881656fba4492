"""Lets a burst of new work in a little at a time, so that /health and the streams get turns."""

import asyncio
from collections import deque
from collections.abc import Callable

from .tenants import HEALTH_PATHS

STARTS_A_TURN = 2  # of the event loop

_HEALTH_CHECKS = tuple(
    f"{method} {path}".encode() for method in ("GET", "HEAD") for path in HEALTH_PATHS
)
MAX_HEALTH_CHECK_BYTES = max(map(len, _HEALTH_CHECKS))


def is_health_check(first_bytes: bytes) -> bool:
    """Told before any parsing, which for thousands of requests would take too long."""
    return first_bytes.startswith(_HEALTH_CHECKS)


class Pacer:
    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()
        self._num_started = 0  # in this turn

    def take_turn(self) -> bool:
        """Whether something may start at once, as whatever comes alone may."""
        if self._waiting or self._num_started >= STARTS_A_TURN:
            return False
        if not self._num_started:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._num_started += 1
        return True

    def postpone(self, start: Callable[[], None]) -> None:
        """For one that was refused its turn."""
        self._waiting.append(start)

    def _next_turn(self) -> None:
        loop = asyncio.get_running_loop()
        self._num_started = min(len(self._waiting), STARTS_A_TURN)
        for _ in range(self._num_started):
            loop.call_soon(self._waiting.popleft())
        if self._num_started:
            loop.call_soon(self._next_turn)

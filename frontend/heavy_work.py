"""Keeps jobs that hold the event loop for milliseconds from following one another at once."""

import asyncio
import time

REST_SHARE = 0.25  # of the time that the job before took
MIN_REST_SECONDS, MAX_REST_SECONDS = 0.001, 0.01


class HeavyWork:
    """/health needs several turns of the loop, so in a crowd of such jobs each follows a rest."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._started_at = 0.0

    async def wait_for_turn(self) -> None:
        """The job is what the caller does until it next waits."""
        is_crowded = self._lock.locked()
        async with self._lock:
            rest = REST_SHARE * (time.monotonic() - self._started_at)
            rest = min(max(rest, MIN_REST_SECONDS), MAX_REST_SECONDS)
            await asyncio.sleep(rest if is_crowded else 0)
            self._started_at = time.monotonic()

"""Times /health from another process: in this one, the clients' work would be timed with it."""

import asyncio
import http.client
import math
import multiprocessing
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from multiprocessing.connection import Connection

from yarl import URL

from .traffic import SECONDS_TO_ANSWER

SECONDS_BETWEEN_PROBES = 0.02
TakeTimes = Callable[[], Awaitable[list[float]]]


@asynccontextmanager
async def watch_health(url: URL) -> AsyncIterator[TakeTimes]:
    """Yields a call for the milliseconds of each probe since the last call; infinite if no 200."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    prober = context.Process(target=_probe, args=(url, theirs), daemon=True)
    prober.start()
    theirs.close()

    async def take_times() -> list[float]:
        ours.send(None)
        times: list[float] = await asyncio.to_thread(ours.recv)
        return times

    try:
        await take_times()  # it has started
        yield take_times
    finally:
        prober.kill()
        prober.join()


def _probe(url: URL, pipe: Connection) -> None:
    """On a new connection each time, as a load balancer's are."""
    times = []
    while True:
        began = time.monotonic()
        connection = http.client.HTTPConnection(url.authority, timeout=SECONDS_TO_ANSWER)
        try:
            connection.request("GET", "/health")
            is_well = connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            is_well = False
        times.append(1000 * (time.monotonic() - began) if is_well else math.inf)
        connection.close()
        if pipe.poll(SECONDS_BETWEEN_PROBES):
            pipe.recv()
            pipe.send(times)
            times.clear()

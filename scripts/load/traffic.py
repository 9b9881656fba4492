"""Sends conversations at the pace that a load asks for."""

import asyncio
import itertools
import math
import random
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..client.client import Client
from ..client.exchange import Exchange, Message, RequestSpec, now
from .history import continued

SECONDS_BETWEEN_LAG_PROBES = 0.01

# Each turn's messages are added to all that was said before, the model's answers included.
Conversation = list[RequestSpec]


class Outcome(NamedTuple):
    exchange: Exchange
    messages: list[Message]
    answer: str
    client: int  # of a closed loop


@dataclass
class Traffic:
    """One level's requests. If it is cancelled, `exchanges` still holds all that had ended."""

    client: Client
    on_end: Callable[[Outcome], None]
    duration: float = math.inf  # after which no request starts
    think_time: float = 0.0
    exchanges: list[Exchange] = field(default_factory=list)
    lags: list[float] = field(default_factory=list)  # how late this process woke, time after time
    num_sent: int = 0
    started: float = 0.0
    ended: float = 0.0

    async def closed_loop(self, conversations: Iterable[Conversation], clients: int) -> None:
        """Each client takes the next conversation when its last has ended."""
        remaining = iter(conversations)

        async def work(client: int) -> None:
            while self._is_open(now()) and (conversation := next(remaining, None)):
                await self._converse(conversation, None, client)

        async with self._running() as tasks:
            for client in range(clients):
                tasks.create_task(work(client))

    async def open_loop(
        self, conversations: Iterable[Conversation], offsets: Iterable[float]
    ) -> None:
        """Conversations start at their offsets, however many are still going."""
        async with self._running() as tasks:
            for conversation, offset in zip(conversations, offsets, strict=False):
                if not self._is_open(due := self.started + offset):
                    break
                await _sleep_until(due)
                tasks.create_task(self._converse(conversation, due))
                await asyncio.sleep(0)  # it is sent before the next prompt is made

    async def _converse(self, turns: Conversation, due: float | None, client: int = 0) -> None:
        messages = turns[0].messages
        reasoning: list[str] = []
        for number, turn in enumerate(turns, 1):
            self.num_sent += 1
            if due is not None:  # a brisk event loop can still fall behind the arrivals
                self.lags.append(now() - due)
            exchange, answer = await self.client.send(
                replace(turn, messages=messages), due, lambda text, _: reasoning.append(text)
            )
            self.exchanges.append(exchange)
            self.on_end(Outcome(exchange, messages, answer, client))
            due = exchange.ended + self.think_time
            if exchange.cause or number == len(turns) or not self._is_open(due):
                return
            messages = continued(messages, "".join(reasoning), answer, turns[number].messages)
            reasoning.clear()
            await _sleep_until(due)

    def _is_open(self, time: float) -> bool:
        return time - self.started < self.duration

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[asyncio.TaskGroup]:
        watch = asyncio.create_task(self._watch_lag())
        self.started = now()
        try:
            async with asyncio.TaskGroup() as tasks:
                yield tasks
        finally:
            self.ended = now()
            watch.cancel()

    async def _watch_lag(self) -> None:
        while True:
            await _sleep_until(due := now() + SECONDS_BETWEEN_LAG_PROBES)
            self.lags.append(now() - due)


def poisson_offsets(rate: float, rng: random.Random) -> Iterator[float]:
    gaps = (rng.expovariate(rate) for _ in itertools.count())
    return itertools.accumulate(gaps, initial=0.0)


async def _sleep_until(time: float) -> None:
    while (seconds := time - now()) > 0:  # the loop's timers are rounded, and may be early
        await asyncio.sleep(seconds)

"""Sends each load as key A, and observes how the server and key B fare beside it."""

import asyncio
import io
import json
import random
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from itertools import count
from typing import Any

import aiohttp
from yarl import URL

from ...load.workloads.filler import words
from .cases import CHAT, COMPLETIONS, Json
from .findings import Probe, Trial
from .health import watch_health
from .loads import KEY_A, KEY_B, PINS, Load, completion, well_behaved_load, with_schema
from .processes import Processes
from .replies import ParsedReply
from .traffic import FAILURES, SECONDS_TO_ANSWER, ask, has_error_message

NUM_PROBES = 5
NUM_BASELINE_PROBES = 15  # every load is judged by their median
SECONDS_BETWEEN_PROBES = 0.1
SECONDS_BETWEEN_SAMPLES = 0.05
CACHED_TOKENS = 900
FILLER_TOKENS = 128


async def run_trials(url: URL, processes: Processes, loads: list[Load]) -> AsyncIterator[Trial]:
    """The first trial is of a well-behaved A."""
    async with _session(url, KEY_B) as session, watch_health(url) as take_times:
        b = Bystander(session)
        await _fill_pool(url, await b.stats())
        await b.warm_up()
        for number, load in enumerate([well_behaved_load(), *loads]):
            trial = Trial(load.name, load.refusals)
            a = Sender(url, load, trial)
            await b.wait_until_idle()
            await take_times()
            async with _measuring_growth(processes, trial), a.sending():
                try:
                    for _ in range(NUM_PROBES if number else NUM_BASELINE_PROBES):
                        trial.probes.append(await b.probe())
                        await asyncio.sleep(SECONDS_BETWEEN_PROBES)
                    if not load.is_abandoned:
                        await a.finish()
                    trial.lost_tokens = await b.count_lost_tokens()
                    await b.pin()
                except FAILURES as error:
                    trial.problems_of_b.append(str(error) or repr(error))
            trial.health_ms = await take_times()
            yield trial


class Sender:
    """Key A. It repeats a load that ends early, so that all of B's probes meet it."""

    def __init__(self, url: URL, load: Load, trial: Trial) -> None:
        self._url, self._load, self._trial = url, load, trial
        self._bodies = [json.dumps(body).encode() for body in load.bodies]
        self._num_clients = min(load.at_once, len(load.bodies))
        self._begun = asyncio.Semaphore(0)
        self._repeats = True

    @asynccontextmanager
    async def sending(self) -> AsyncIterator[None]:
        """Entered when the first requests are on their way, so that B's comes behind them all."""
        self._task = asyncio.create_task(self._run())
        try:
            for _ in range(self._num_clients):
                await self._begun.acquire()
            yield
        finally:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def finish(self) -> None:
        self._repeats = False
        await self._task

    async def _run(self) -> None:
        async def count_begun(*_: object) -> None:
            self._begun.release()

        trace = aiohttp.TraceConfig()
        trace.on_request_headers_sent.append(count_begun)
        trace.on_request_exception.append(count_begun)
        async with _session(self._url, KEY_A, trace) as session:
            while self._repeats:
                bodies = iter(self._bodies)
                await asyncio.gather(
                    *(self._send(session, bodies) for _ in range(self._num_clients))
                )

    async def _send(self, session: aiohttp.ClientSession, bodies: Iterator[bytes]) -> None:
        for body in bodies:
            try:
                async with session.post(self._load.path, data=io.BytesIO(body)) as response:
                    if response.ok:
                        async for _ in response.content.iter_any():  # up to hundreds of megabytes
                            pass
                    elif not has_error_message(await response.read()):
                        self._trial.problems_of_a.append(f"a {response.status} gave no reason")
                    self._trial.statuses[response.status] += 1
            except FAILURES as error:
                self._trial.problems_of_a.append(repr(error))


class Bystander:
    """Key B, which asks for little."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session, self._numbers = session, count()
        self._cached = completion(CACHED_TOKENS, 1)
        self._num_cached = 0

    async def warm_up(self) -> None:
        await self.probe()
        await self._ask(COMPLETIONS, self._cached)
        self._num_cached = (await self._ask(COMPLETIONS, self._cached)).cached_tokens

    async def probe(self) -> Probe:
        """A chat with a new schema, which needs the tokenizer, the compiler and the model."""
        body = with_schema({"enum": ["yes", f"no {next(self._numbers)}"]})
        before = asyncio.create_task(self._count_tokens())  # not awaited: it would outwait a burst
        began = time.monotonic()
        try:
            reply = await self._ask(CHAT, body)
            seconds = time.monotonic() - began
        finally:
            tokens_before = await before
        own = reply.prompt_tokens - reply.cached_tokens + reply.completion_tokens
        return Probe(seconds, max(0, await self._count_tokens() - tokens_before - own))

    async def count_lost_tokens(self) -> int:
        return self._num_cached - (await self._ask(COMPLETIONS, self._cached)).cached_tokens

    async def pin(self) -> None:
        await self._call("POST", PINS, {"name": "mine", "prompt": words(40, random.Random(0))})
        await self._call("DELETE", f"{PINS}/mine")

    async def wait_until_idle(self) -> None:
        async with asyncio.timeout(SECONDS_TO_ANSWER):
            while (stats := await self.stats())["requests"]["active"] or stats["kv"][
                "running_tokens"
            ]:
                await asyncio.sleep(SECONDS_BETWEEN_SAMPLES)

    async def stats(self) -> Any:
        return await self._call("GET", "/v1/stats")

    async def _count_tokens(self) -> int:
        stats = await self.stats()
        computed: int = stats["throughput"]["prefill_tokens_total"]
        generated: int = stats["requests"]["completion_tokens_total"]
        return computed + generated

    async def _ask(self, path: str, body: Json) -> ParsedReply:
        return await ask(self._session, path, body | {"stream": False})

    async def _call(self, method: str, path: str, body: Json | None = None) -> Any:
        async with self._session.request(method, path, json=body, raise_for_status=True) as answer:
            return await answer.json()


async def _fill_pool(url: URL, stats: Json) -> None:
    """From then on each new page evicts one, and no first use of a page counts as growth."""
    num_tokens = stats["kv"]["total_pages"] * stats["kv"]["page_size"]
    async with _session(url, KEY_A) as session:
        for _ in range((num_tokens - CACHED_TOKENS) // FILLER_TOKENS):
            await ask(session, COMPLETIONS, completion(FILLER_TOKENS, 1) | {"stream": False})


@asynccontextmanager
async def _measuring_growth(processes: Processes, trial: Trial) -> AsyncIterator[None]:
    async def sample() -> None:
        for name, size in (await asyncio.to_thread(processes.memory)).items():
            grown = size - before.setdefault(name, size)
            trial.growth[name] = max(trial.growth.get(name, 0), grown)

    async def keep_sampling() -> None:
        while True:
            await sample()
            await asyncio.sleep(SECONDS_BETWEEN_SAMPLES)

    before = processes.memory()
    sampling = asyncio.create_task(keep_sampling())
    try:
        yield
    finally:
        sampling.cancel()
    await sample()


def _session(url: URL, key: str, *traces: aiohttp.TraceConfig) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {key}", "Content-Type": "application/json"},
        timeout=aiohttp.ClientTimeout(SECONDS_TO_ANSWER),
        trace_configs=list(traces),
    )

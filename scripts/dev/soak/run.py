"""Takes a running server through the stages of a soak."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from yarl import URL

from ....frontend.recovery.culprits import CULPRIT_CRASHES
from .burst import run_burst
from .cases import COMPLETIONS, PIN, TINY, Json, good_cases
from .findings import Findings, Idle, Kill
from .processes import FRONTEND, Processes
from .traffic import FAILURES, SECONDS_TO_ANSWER, MixedClients, ask, body_of

NUM_CLIENTS = 16
CALM_SHARE = 1 / 3  # of the time, at its end: a restart would hide what a worker leaks
SECONDS_TO_SETTLE = 20
SECONDS_BETWEEN_SAMPLES = 0.5


@dataclass(frozen=True)
class SoakPlan:
    seconds: float
    kills: int
    connections: int
    seed: int


class Soak:
    def __init__(
        self, url: URL, processes: Processes, temp: Path, note: Callable[[str], None]
    ) -> None:
        self._url, self._processes, self._temp, self._note = url, processes, temp, note
        self._kills: list[Kill] = []
        self._listed: list[Json] = []
        self._cursor = 0
        self._memory: defaultdict[str, list[int]] = defaultdict(list)
        self._is_calm = False

    async def run(self, plan: SoakPlan, log: list[str]) -> Findings:
        # No connection is kept, so that the idle server's sockets can be counted.
        connector = aiohttp.TCPConnector(force_close=True)
        timeout = aiohttp.ClientTimeout(SECONDS_TO_ANSWER)
        async with aiohttp.ClientSession(
            self._url, connector=connector, timeout=timeout
        ) as session:
            self._session, cases = session, good_cases()
            self._note(f"Running {len(cases) + 1} requests alone")
            solo = {}
            for case in [*cases, TINY]:
                solo[case.name] = await ask(session, case.path, body_of(case, is_stream=False))
            await self._call("POST", "/v1/prompts", PIN)
            before = await self._idle()
            await self._read_list()
            self._listed.clear()
            traffic = MixedClients(session, cases, plan.seed)
            await self._run_traffic(traffic, plan)
            after = await self._idle()
            await self._read_list()
            self._note(f"Opening {plan.connections:,} connections")
            burst = await run_burst(self._url, plan.connections, solo[TINY.name])
            return Findings(
                solo=solo,
                sent=traffic.sent,
                kills=self._kills,
                listed=self._listed,
                before=before,
                after=after,
                at_end=await self._idle(),
                memory=self._memory,
                burst=burst,
                whole_pool=await self._fill_pool(before.stats["model"]["ctx"]),
                left_behind=[],
                log=log,
            )

    async def _run_traffic(self, traffic: MixedClients, plan: SoakPlan) -> None:
        self._note(f"{plan.seconds / 60:g} minutes of traffic with {plan.kills} kills")
        clients = (traffic.run_client() for _ in range(NUM_CLIENTS))
        jobs = self._kill_then_calm(traffic, plan), self._watch(traffic), *clients
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            await asyncio.gather(*tasks)  # if the server has ended, the watch fails at once
        finally:
            for task in tasks:
                task.cancel()

    async def _kill_then_calm(self, traffic: MixedClients, plan: SoakPlan) -> None:
        calm = plan.seconds * (CALM_SHARE if plan.kills else 1)
        await self._kill_workers(traffic, plan, plan.seconds - calm)
        self._is_calm = True
        await asyncio.sleep(calm)
        traffic.is_over = True

    async def _kill_workers(self, traffic: MixedClients, plan: SoakPlan, seconds: float) -> None:
        """Each in turn, at even intervals unless recovering takes longer."""
        names, began = sorted(self._processes.workers()), time.monotonic()
        random.Random(plan.seed).shuffle(names)
        for number in range(plan.kills):
            await asyncio.sleep(began + seconds * (number + 1) / plan.kills - time.monotonic())
            # The server would rightly take a request that meets so many crashes for their cause.
            while any(sent.num_kills + 1 >= CULPRIT_CRASHES for sent in traffic.open.values()):
                await asyncio.sleep(0.05)
            for sent in traffic.open.values():
                sent.num_kills += 1
            kill = await self._kill(names[number % len(names)])
            self._kills.append(kill)
            outcome = f"back in {kill.seconds:.1f} s" if kill.seconds else "it did not come back"
            self._note(
                f"Kill {number + 1}, after {len(traffic.sent):,} requests: {kill.worker}, {outcome}"
            )
            if not kill.seconds:
                return

    async def _kill(self, name: str) -> Kill:
        began, victim = time.monotonic(), self._processes.workers().get(name)
        with suppress(psutil.Error, *FAILURES):
            async with asyncio.timeout(SECONDS_TO_ANSWER):
                if victim:
                    victim.kill()
                while True:
                    await asyncio.sleep(0.05)
                    is_replaced = self._processes.workers().get(name, victim) != victim
                    async with self._session.get("/health") as health:
                        if is_replaced and health.status == 200:
                            return Kill(name, time.monotonic() - began)
        return Kill(name, None)

    async def _watch(self, traffic: MixedClients) -> None:
        while not traffic.is_over:
            for name, size in self._processes.memory().items():
                if self._is_calm or name == FRONTEND:
                    self._memory[name].append(size)
            await self._read_list()
            await asyncio.sleep(SECONDS_BETWEEN_SAMPLES)

    async def _read_list(self) -> None:
        while (page := await self._call("GET", f"/v1/requests?since={self._cursor}"))["entries"]:
            self._listed += page["entries"]
            self._cursor = page["next_cursor"]

    async def _idle(self) -> Idle:
        """Waits for what was abandoned to be cleared away. What never is, the checks will show."""
        deadline = time.monotonic() + SECONDS_TO_SETTLE
        while True:
            stats = await self._call("GET", "/v1/stats")
            is_busy = stats["requests"]["active"] or stats["kv"]["running_tokens"]
            if not is_busy or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.1)
        pins = (await self._call("GET", "/v1/prompts"))["data"]
        await asyncio.sleep(1)  # for the server to close these connections too
        return Idle(
            stats=stats,
            pins=[(pin["name"], pin["tokens"]) for pin in pins],
            descriptors=self._processes.descriptors(),
            files={str(path.relative_to(self._temp)) for path in self._temp.rglob("*")},
            processes=self._processes.count_alive(),
        )

    async def _fill_pool(self, num_tokens: int) -> str | None:
        """It does not go by the server's own count of its pages."""
        body = {"prompt": [100] * (num_tokens - 1), "max_tokens": 1, "stream": False}
        try:
            await ask(self._session, COMPLETIONS, body)
        except FAILURES as error:
            return f"a prompt as long as the context failed: {error!r}"
        return None

    async def _call(self, method: str, path: str, body: Json | None = None) -> Any:
        async with self._session.request(method, path, json=body, raise_for_status=True) as answer:
            return await answer.json()

"""`stoker bench`: measures a server at each level of a load."""

import asyncio
import math
import random
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from msgspec import json

from ..client.client import Client, Target, connect
from ..client.errors import CommandError
from ..client.terminal import Terminal
from .files import write_outputs
from .report import server_stats
from .report.caveats import workload_caveats
from .report.html_report import render_report
from .report.results import Level, Limits, Load, Results
from .report.summary import summarize
from .report.tables import describe_level, describe_run, level_notes, level_tables, sweep_table
from .traffic import Traffic, poisson_offsets
from .workloads.filler import Filler, calibrate
from .workloads.scenarios import Scenario, Span
from .workloads.trace import Trace

MIN_REQUESTS = 32
REQUESTS_PER_CLIENT = 4
TRACE_WARM_UP = Scenario(name="random", prompt_tokens=Span(128, 128), output_tokens=Span(16, 16))


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    target: Target
    workload: Scenario | Trace
    loads: list[Load]
    requests: int | None
    duration: float
    warmup: int
    seed: int
    limits: Limits
    json: Path | None
    html: Path | None

    def requests_at(self, load: Load) -> int | None:
        """None leaves the end to `duration`."""
        if isinstance(self.workload, Trace):
            return self.requests or len(self.workload.lines)
        if self.requests or math.isfinite(self.duration):
            return self.requests
        clients = int(load.value) if load.kind == "concurrency" else 1
        return max(MIN_REQUESTS, clients * max(REQUESTS_PER_CLIENT, self.workload.num_requests))


async def run_bench(settings: BenchSettings, terminal: Terminal) -> bool:
    """Returns whether every request succeeded."""
    async with connect(settings.target) as client:
        return await Bench(settings, client, terminal).run()


class Bench:
    def __init__(self, settings: BenchSettings, client: Client, terminal: Terminal) -> None:
        self._settings = settings
        self._client = client
        self._terminal = terminal
        self._scenario = settings.workload if isinstance(settings.workload, Scenario) else None
        self._filler = Filler()
        self._results = Results(
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            url=settings.target.url,
            model=client.model,
            endpoint=settings.target.endpoint,
            workload=str(settings.workload).encode(errors="backslashreplace").decode(),
            scenario=self._scenario,
            body_fields=settings.target.fields,
            seed=settings.seed,
            goodput_limits_ms=settings.limits,
            levels=[],
        )

    async def run(self) -> bool:
        self._terminal.facts(describe_run(self._results))
        workload = self._settings.workload
        if isinstance(workload, Trace) and workload.ignored_fields:
            self._terminal.note(f"Ignored in the trace: {', '.join(workload.ignored_fields)}")
        try:
            await self._warm_up()
            for index, load in enumerate(self._settings.loads):
                await self._measure(index, load)
        except asyncio.CancelledError:
            self._results.interrupted = True
            self._terminal.note("Interrupted.")
            raise
        finally:
            self._publish()
        return not any(level.failed for level in self._results.levels)

    async def _warm_up(self) -> None:
        settings, scenario = self._settings, self._scenario
        with_system = bool(scenario and scenario.prefix_tokens)
        rng = random.Random(f"{settings.seed} probes")
        self._filler = await calibrate(self._client, with_system, rng)
        # A trace's own prompts would be cached by the time that they are measured.
        turns = (scenario or TRACE_WARM_UP).conversations(
            self._filler, settings.seed, "warm-up", settings.warmup
        )
        clients = max(load.value if load.kind == "concurrency" else 1 for load in settings.loads)
        with self._terminal.progress("warm-up", settings.warmup) as advance:
            traffic = Traffic(self._client, lambda outcome: advance(outcome.exchange))
            await traffic.closed_loop(turns, min(settings.warmup, int(clients)))
        if traffic.exchanges and all(each.cause for each in traffic.exchanges):
            first = traffic.exchanges[0]
            raise CommandError(f"the warm-up failed: {first.cause}: {first.detail}")

    async def _measure(self, index: int, load: Load) -> None:
        settings = self._settings
        requests = settings.requests_at(load)
        conversations = settings.workload.conversations(
            self._filler, settings.seed, f"level {index} {load}", requests
        )
        before, after = await server_stats.poll(self._client), None
        traffic = Traffic(
            self._client,
            lambda outcome: advance(outcome.exchange),
            settings.duration,
            self._scenario.think_time if self._scenario else 0.0,
        )
        try:
            with self._terminal.progress(str(load), requests, settings.duration) as advance:
                if load.kind == "concurrency":
                    await traffic.closed_loop(conversations, int(load.value))
                elif load.kind == "speed" and isinstance(settings.workload, Trace):
                    await traffic.open_loop(conversations, settings.workload.offsets(load.value))
                else:
                    rate = load.value / (self._scenario.num_requests if self._scenario else 1)
                    rng = random.Random(f"{settings.seed} arrivals")
                    await traffic.open_loop(conversations, poisson_offsets(rate, rng))
            after = before and await server_stats.poll(self._client)
        finally:
            if traffic.exchanges:
                server = server_stats.subtract(after, before)
                self._add(summarize(traffic, load, settings.limits, server))

    def _add(self, level: Level) -> None:
        if self._scenario and level.completed:
            ignores_eos = bool(self._settings.target.fields.get("ignore_eos"))
            level.warnings.extend(
                workload_caveats(level, self._scenario, self._filler, ignores_eos)
            )
        self._results.levels.append(level)
        self._terminal.say()
        self._terminal.say(str(level.load), "bold underline")
        self._terminal.facts(describe_level(level, self._settings.limits))
        for table in level_tables(level):
            self._terminal.table(table)
        for note in level_notes(level):
            self._terminal.say(note, "yellow")

    def _publish(self) -> None:
        settings, results = self._settings, self._results
        if not results.levels:
            return
        outputs = {}
        if settings.json:
            outputs[settings.json] = json.format(json.encode(results)) + b"\n"
        if settings.html:
            outputs[settings.html] = render_report(results).encode()
        try:
            write_outputs(outputs)
        finally:
            if len(results.levels) > 1:
                self._terminal.table(sweep_table(results.levels))
        for path in outputs:
            self._terminal.note(f"Wrote {path}")

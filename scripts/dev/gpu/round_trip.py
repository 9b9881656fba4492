"""KV and state that are saved from the pool and loaded back, against the reference's."""

import random
from itertools import chain, count, islice
from typing import NamedTuple

import torch
from msgspec.structs import replace

from ....engine.step import (
    Admission,
    Chunk,
    PageUpdate,
    Runner,
    StateCopy,
    StepPlan,
    StepResult,
)
from ....ipc.sampling import Sampling
from ....ipc.sequences import EngineInfo


class Home(NamedTuple):
    """Where a sequence lives. Each table's last page is for the token after the saved ones."""

    slot: int
    tables: list[list[int]]
    snapshots: list[list[int]]  # one, if the model has state

    @staticmethod
    def two(info: EngineInfo, num_pages: int) -> "list[Home]":
        """At the two ends of the pool, the far one being where an offset would overflow."""
        homes, tables = [], range(1 + info.num_window_tables)
        for slot, pages in ((0, count()), (info.num_slots - 1, count(info.num_pages - 1, -1))):
            own = [list(islice(pages, num_pages + 1))[::-1] for _ in tables]
            snapshot = list(islice(pages, info.snapshot_pages))
            homes.append(Home(slot, own, [snapshot] if snapshot else []))
        return homes

    @property
    def saving(self) -> StepPlan:
        full, *windows = (pages[:-1] for pages in self.tables)
        by_tokens = list(map(list, zip(*windows, strict=True)))
        return StepPlan(page_saves=full, window_saves=by_tokens, snapshot_saves=self.snapshots)

    @property
    def pages(self) -> list[int]:
        """Those that hold the saved tokens."""
        return [*chain(*(pages[:-1] for pages in self.tables), *self.snapshots)]

    def moved(self, offset: int) -> "Home":
        tables, snapshots = ([[n + offset for n in pages] for pages in each] for each in self[1:])
        return Home(self.slot, tables, snapshots)

    @property
    def state_copies(self) -> list[StateCopy]:
        return [StateCopy(self.slot, pages) for pages in self.snapshots]

    def computing(self, tokens: list[int], start: int) -> StepPlan:
        return StepPlan(
            admissions=[Admission(self.slot, Sampling(logprobs=5), tokens, len(tokens))],
            page_updates=[PageUpdate(self.slot, 0, each, n) for n, each in enumerate(self.tables)],
            chunks=[Chunk(self.slot, start, tokens[start:], True)],
        )

    def loading(self, plan: StepPlan, saved: StepResult) -> StepPlan:
        return replace(
            plan,
            page_loads=self.saving.page_saves,
            loaded=saved.saved,
            window_loads=self.saving.window_saves,
            loaded_windows=saved.saved_windows,
            snapshot_loads=list(zip(self.snapshots, saved.saved_snapshots, strict=True)),
            restores=self.state_copies,
        )


def round_trip_errors(
    runner: Runner, oracle: Runner, dtype: torch.dtype, num_pages: int
) -> tuple[float, int]:
    """The worst saved part's relative error, and how many results a trip by the host changes."""
    saved, expected = _fill_and_save(runner, num_pages), _fill_and_save(oracle, num_pages)
    pairs = zip(_numbers(saved, dtype), _numbers(expected, torch.float32), strict=True)
    errors = torch.stack([(actual - wanted).norm() / wanted.norm() for actual, wanted in pairs])
    return float(errors.max()), _changes(runner, num_pages, saved)


def results_changed_by_a_trip(runner: Runner, num_pages: int) -> int:
    return _changes(runner, num_pages, _fill_and_save(runner, num_pages))


def _tokens(info: EngineInfo, num_pages: int) -> list[int]:
    """One more than fill the pages."""
    return random.Random(0).choices(range(info.vocab_size), k=num_pages * info.page_size + 1)


def _fill_and_save(runner: Runner, num_pages: int) -> StepResult:
    home, _ = Home.two(runner.info, num_pages)
    filling = home.computing(_tokens(runner.info, num_pages)[:-1], 0)
    for step in list(map(runner.launch, (filling, StepPlan(snapshots=home.state_copies)))):
        step.result()
    return runner.launch(home.saving).result()


def _changes(runner: Runner, num_pages: int, saved: StepResult) -> int:
    tokens, length = _tokens(runner.info, num_pages), num_pages * runner.info.page_size
    first, second = Home.two(runner.info, num_pages)
    in_place = runner.launch(first.computing(tokens, length)).result()
    resumed = runner.launch(second.loading(second.computing(tokens, length), saved))
    # A save sees the pages as they were before its own plan's load.
    zeros = replace(
        saved,
        saved=bytes(len(saved.saved)),
        saved_windows=bytes(len(saved.saved_windows)),
        saved_snapshots=[bytes(len(state)) for state in saved.saved_snapshots],
    )
    again = runner.launch(second.loading(second.saving, zeros))
    trips = [(resumed.result(), again.result())]
    if runner.info.num_host_pages:
        trips.append(_by_host_tier(runner, first, second, tokens))
    return sum(
        (drawn.logprobs != in_place.logprobs) + (replace(read, seconds=saved.seconds) != saved)
        for drawn, read in trips
    )


def _by_host_tier(
    runner: Runner, first: Home, second: Home, tokens: list[int]
) -> tuple[StepResult, StepResult]:
    """Goes on in the second home, and saves from host memory.

    A step needs some of its copies done first, and may leave the others to run beside it.
    """
    host = first.moved(runner.info.num_pages)
    saves = list(zip(first.pages, host.pages, strict=True))
    loads = list(zip(host.pages, second.pages, strict=True))
    overwriting = runner.launch(replace(first.computing(tokens[-1:], 0), host_saves=saves))
    reading = runner.launch(replace(host.saving, host_loads=loads[1::2]))
    overwriting.result()
    resuming = replace(second.computing(tokens, len(tokens) - 1), restores=second.state_copies)
    resumed = runner.launch(replace(resuming, host_loads=loads[::2]))
    read = reading.result()
    return resumed.result(), read


def _numbers(result: StepResult, dtype: torch.dtype) -> list[torch.Tensor]:
    parts = [(data, dtype) for data in (result.saved, result.saved_windows) if data]
    parts += [(data, torch.float32) for data in result.saved_snapshots]
    return [torch.frombuffer(bytearray(data), dtype=kind) for data, kind in parts]

"""KV and state that are saved from the pool and loaded back, against the reference's."""

from itertools import count, islice
from typing import NamedTuple

import numpy as np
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
        pages = count()
        return [
            Home(
                slot,
                [
                    list(islice(pages, num_pages + 1))[::-1]
                    for _ in range(1 + info.num_window_tables)
                ],
                [list(islice(pages, info.snapshot_pages))[::-1]] if info.snapshot_pages else [],
            )
            for slot in (0, info.num_slots - 1)
        ]

    @property
    def saving(self) -> StepPlan:
        full, *windows = (pages[:-1] for pages in self.tables)
        by_tokens = list(map(list, zip(*windows, strict=True)))
        return StepPlan(page_saves=full, window_saves=by_tokens, snapshot_saves=self.snapshots)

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
    length = num_pages * runner.info.page_size
    tokens = np.random.default_rng(0).integers(runner.info.vocab_size, size=length + 1).tolist()

    def fill_and_save(runner: Runner) -> StepResult:
        home, _ = Home.two(runner.info, num_pages)
        plans = home.computing(tokens[:length], 0), StepPlan(snapshots=home.state_copies)
        for step in list(map(runner.launch, plans)):
            step.result()
        return runner.launch(home.saving).result()

    saved = fill_and_save(runner)
    pairs = zip(_numbers(saved, dtype), _numbers(fill_and_save(oracle), torch.float32), strict=True)
    errors = torch.stack([(actual - wanted).norm() / wanted.norm() for actual, wanted in pairs])

    first, second = Home.two(runner.info, num_pages)
    in_place = runner.launch(first.computing(tokens, length)).result()
    resumed = runner.launch(second.loading(second.computing(tokens, length), saved))
    # A save sees the pages as they were before its own plan's load.
    zeros = replace(
        saved, saved=bytes(len(saved.saved)), saved_windows=bytes(len(saved.saved_windows))
    )
    again = runner.launch(second.loading(second.saving, zeros))
    changed = resumed.result().logprobs != in_place.logprobs
    return float(errors.max()), changed + (replace(again.result(), seconds=saved.seconds) != saved)


def _numbers(result: StepResult, dtype: torch.dtype) -> list[torch.Tensor]:
    parts = [(data, dtype) for data in (result.saved, result.saved_windows) if data]
    parts += [(data, torch.float32) for data in result.saved_snapshots]
    return [torch.frombuffer(bytearray(data), dtype=kind) for data, kind in parts]

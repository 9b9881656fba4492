"""KV that is saved from the pool and loaded back, against the reference's."""

import numpy as np
import torch

from ....engine.step import Admission, Chunk, PageUpdate, Runner, StepPlan
from ....ipc.sampling import Sampling


def round_trip_errors(
    runner: Runner, oracle: Runner, dtype: torch.dtype, num_pages: int
) -> tuple[float, int]:
    """The saved KV's relative error, and how many results a trip through the host changes."""
    first, second = list(reversed(range(num_pages))), list(range(num_pages, 2 * num_pages))
    length = num_pages * runner.info.page_size
    tokens = np.random.default_rng(0).integers(runner.info.vocab_size, size=length + 1).tolist()

    def fill_and_save(runner: Runner) -> bytes:
        plans = _computing(tokens[:length], first, 0), StepPlan(page_saves=first)
        return [step.result() for step in list(map(runner.launch, plans))][1].saved

    saved = fill_and_save(runner)
    actual = torch.frombuffer(bytearray(saved), dtype=dtype)
    expected = torch.frombuffer(bytearray(fill_and_save(oracle)), dtype=torch.float32)

    spare = 2 * num_pages
    in_place = runner.launch(_computing(tokens, [*first, spare], length)).result()
    moved = _computing(tokens, [*second, spare], length)
    moved.page_loads, moved.loaded = second, saved
    resumed = runner.launch(moved)
    # A save sees the pages as they were before its own plan's load.
    again = runner.launch(StepPlan(page_saves=second, page_loads=second, loaded=bytes(len(saved))))
    changed = (resumed.result().logprobs != in_place.logprobs) + (again.result().saved != saved)
    return float((actual - expected).norm() / expected.norm()), changed


def _computing(tokens: list[int], pages: list[int], start: int) -> StepPlan:
    return StepPlan(
        admissions=[Admission(0, Sampling(logprobs=5), tokens, len(tokens))],
        page_updates=[PageUpdate(0, 0, pages)],
        chunks=[Chunk(0, start, tokens[start:], True)],
    )

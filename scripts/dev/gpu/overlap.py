"""Checks the overlap of steps: it must change no result, and no launch may wait for the device."""

import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ....engine.step import Masks, PendingStep, Runner, StepPlan, StepResult


class RecordingRunner:
    """Notes its steps, so that they can be run again without overlap."""

    def __init__(self, runner: Runner) -> None:
        self.info, self._runner = runner.info, runner
        self.plans: list[StepPlan] = []
        self._pending: deque[PendingStep] = deque()
        self.results: list[StepResult] = []

    def launch(self, plan: StepPlan) -> PendingStep:
        """Stands in for the step itself: masks are for the latest, and results come in order."""
        self.plans.append(plan)
        self._pending.append(self._runner.launch(plan))
        return self

    def set_masks(self, masks: Masks) -> None:
        self._pending[-1].set_masks(masks)

    def result(self) -> StepResult:
        result = self._pending.popleft().result()
        result.seconds = 0  # or the machine's speed would decide how prompts are cut into steps
        self.results.append(result)
        return result

    def steps_that_differ_alone(self) -> int:
        steps = list(zip(self.plans, self.results, strict=True))
        return sum(self.launch(plan).result() != overlapped for plan, overlapped in steps)


class WaitNotingRunner:
    def __init__(self, runner: Runner) -> None:
        self.info, self._runner = runner.info, runner
        self.waits: set[str] = set()

    def launch(self, plan: StepPlan) -> PendingStep:
        with noting_waits(self.waits):
            return self._runner.launch(plan)


@contextmanager
def noting_waits(lines: set[str]) -> Iterator[None]:
    """Adds the source lines that wait for the device."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    lines |= {f"{w.filename}:{w.lineno}" for w in caught if "called a synchron" in str(w.message)}

"""Finds the lines at which a launch waits for the device, which would undo the overlap."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ....engine.step import PendingStep, Runner, StepPlan


class WaitNotingRunner:
    def __init__(self, runner: Runner) -> None:
        self.info, self._runner = runner.info, runner
        self.waits: set[str] = set()

    def launch(self, plan: StepPlan) -> PendingStep:
        with noting_waits(self.waits):
            return self._runner.launch(plan)


@contextmanager
def noting_waits(lines: set[str]) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    lines |= {f"{w.filename}:{w.lineno}" for w in caught if "called a synchron" in str(w.message)}

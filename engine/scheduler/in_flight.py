"""The steps that the runner has been given and has not answered yet: two at most."""

from collections import deque
from dataclasses import dataclass
from time import monotonic

from ...ipc.memory import ExpertCounts
from ...ipc.sequences import StepOutput
from ..step import Masks, PendingStep, Runner, is_out_of_memory
from .grammar import make_masks
from .scheduled_step import ScheduledStep
from .scheduler import Scheduler


@dataclass(slots=True)
class _Launched:
    step: ScheduledStep
    pending: PendingStep | None = None  # unset around each call, so None marks one that raised


class InFlightSteps:
    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._steps: deque[_Launched] = deque()  # the oldest first
        self.expert_counts = ExpertCounts()

    @property
    def latest(self) -> ScheduledStep | None:
        return self._steps[-1].step if self._steps else None

    @property
    def has_failed(self) -> bool:
        """Whether the runner has raised an error, as opposed to our own code."""
        return any(each.pending is None for each in self._steps)

    def launch(self, step: ScheduledStep) -> None:
        step.launched_at = monotonic()
        self._steps.append(launched := _Launched(step))
        launched.pending = self._runner.launch(step.plan)

    def commit_oldest(self, output: StepOutput) -> None:
        """Waits for its result."""
        launched = self._steps[0]
        pending, launched.pending = launched.pending, None
        assert pending is not None
        result = pending.result()
        self._steps.popleft()
        self.expert_counts = result.experts or self.expert_counts
        self._scheduler.commit(launched.step, result, output)

    def send_masks(self) -> None:
        """For the latest step, once the one before it is committed: masks depend on its tokens."""
        launched = self._steps[-1]
        if launched.step.plan.awaits_masks:
            matchers = [None if each.finished else each.matcher for each in launched.step.sampled]
            masks = make_masks(launched.step.plan, matchers)
            pending, launched.pending = launched.pending, None
            assert pending is not None
            pending.set_masks(masks)
            launched.pending = pending

    def abandon(self, output: StepOutput) -> list[ScheduledStep]:
        """After a failure. Returns the step that failed, and any that came after it."""
        try:
            if self._steps[0].pending:
                self.commit_oldest(output)
            elif later := self._steps[-1].pending:
                if self._steps[-1].step.plan.awaits_masks:
                    later.set_masks(Masks())
                later.result()
        except Exception as error:
            if not (self.has_failed and is_out_of_memory(error)):
                raise
        lost = [each.step for each in self._steps]
        self._steps.clear()
        return lost

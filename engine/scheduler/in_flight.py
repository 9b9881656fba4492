"""The steps that the runner has been given and has not answered yet: two at most."""

from collections import deque
from dataclasses import dataclass
from time import monotonic

from ...ipc.sequences import StepOutput
from ..step import Masks, PendingStep, Runner, is_out_of_memory
from .grammar import make_masks
from .outputs import Step
from .scheduler import Scheduler


@dataclass(slots=True)
class _Flight:
    step: Step
    pending: PendingStep | None = None  # None during each call, so for good if one raises


class Flights:
    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._flights: deque[_Flight] = deque()  # the oldest first

    @property
    def latest(self) -> Step | None:
        return self._flights[-1].step if self._flights else None

    @property
    def has_failed(self) -> bool:
        """Whether the runner has raised an error, as opposed to our own code."""
        return any(flight.pending is None for flight in self._flights)

    def launch(self, step: Step) -> None:
        step.launched_at = monotonic()
        self._flights.append(flight := _Flight(step))
        flight.pending = self._runner.launch(step.plan)

    def land(self, output: StepOutput) -> None:
        """Wait for the oldest, and commit it."""
        flight = self._flights[0]
        pending, flight.pending = flight.pending, None
        assert pending is not None
        result = pending.result()
        self._flights.popleft()
        self._scheduler.commit(flight.step, result, output)

    def constrain(self) -> None:
        """For the latest. Only now are the tokens known that come before its own."""
        flight = self._flights[-1]
        if flight.step.plan.awaits_masks:
            matchers = [None if each.finished else each.matcher for each in flight.step.sampled]
            masks = make_masks(flight.step.plan, matchers)
            pending, flight.pending = flight.pending, None
            assert pending is not None
            pending.constrain(masks)
            flight.pending = pending

    def give_up(self, output: StepOutput) -> list[Step]:
        """After a failure. Returns the step that failed, and any that came after it."""
        try:
            if self._flights[0].pending:
                self.land(output)
            elif later := self._flights[-1].pending:
                if self._flights[-1].step.plan.awaits_masks:
                    later.constrain(Masks())
                later.result()
        except Exception as error:
            if not (self.has_failed and is_out_of_memory(error)):
                raise
        lost = [flight.step for flight in self._flights]
        self._flights.clear()
        return lost

"""The overlap loop: step N+1 is planned and launched while step N runs."""

from collections.abc import Callable, Iterator
from typing import NoReturn

from ...ipc.sequences import Abort, Generate, StepOutput
from ..step import PendingStep, Runner
from .scheduler import Scheduler, Step


class Pipeline:
    """A scheduler that keeps one step ahead of its runner."""

    def __init__(self, runner: Runner) -> None:
        self.scheduler = Scheduler(runner.info)
        self._runner = runner
        self._launched: tuple[Step, PendingStep] | None = None

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and self._launched is None

    def accept(self, message: Generate | Abort) -> StepOutput | None:
        """Returns the sequences that the message ends on the spot, if there are any."""
        if isinstance(message, Generate):
            finished = self.scheduler.add(message)
        else:
            finished = self.scheduler.abort(message.ids)
        return StepOutput(finished=finished) if finished else None

    def advance(self) -> StepOutput | None:
        """Launch the next step, then wait for the one before it and return what that produced."""
        previous, step = self._launched, self.scheduler.plan()
        self._launched = (step, self._runner.launch(step.plan)) if step else None
        if previous is None:
            return None
        step, pending = previous
        return self.scheduler.commit(step, pending.result())


def run(
    runner: Runner,
    receive: Callable[[bool], list[Generate | Abort]],
    send: Callable[[Generate | StepOutput], None],
) -> NoReturn:
    """Serve for ever. `receive(block)` returns all waiting messages, at least one if `block`."""
    pipeline = Pipeline(runner)
    while True:
        for message in receive(pipeline.idle):
            if isinstance(message, Generate):
                send(message)
            if output := pipeline.accept(message):
                send(output)
        if output := pipeline.advance():
            send(output)


def drain(runner: Runner, requests: list[Generate]) -> Iterator[StepOutput]:
    """Run `requests` to their ends, starting from an empty cache."""
    pipeline = Pipeline(runner)
    for request in requests:
        if output := pipeline.accept(request):
            yield output
    while not pipeline.idle:
        if output := pipeline.advance():
            yield output

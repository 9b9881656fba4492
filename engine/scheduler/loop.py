"""Drives a pipeline: for ever between two channels, or through a list of requests."""

import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from ...ipc.sequences import Generate, StepOutput
from ..step import Runner
from .constraint import Compile
from .pipeline import Message, Pipeline, Surroundings

Receive = Callable[[bool], list[Message]]


def run(
    pipeline: Pipeline, receive: Receive, send: Callable[[Generate | StepOutput], None]
) -> NoReturn:
    """Serve for ever. `receive(block)` returns all waiting messages, at least one if `block`."""
    reported = None
    while True:
        for message in _sleep(pipeline, receive) if pipeline.can_sleep else receive(False):
            if isinstance(message, Generate):
                send(message)
            if output := pipeline.accept(message):
                send(output)
        output = pipeline.advance()
        if (status := pipeline.status()) != reported:
            output = output or StepOutput()
            output.status = reported = status
        if output:
            send(output)


def _sleep(pipeline: Pipeline, receive: Receive) -> list[Message]:
    """Until a message comes, which an alarm sees to when a pin expires."""
    if (expiry := pipeline.pins.next_expiry) is None:
        return receive(True)
    seconds = min(expiry - pipeline.around.clock(), threading.TIMEOUT_MAX)
    alarm = threading.Timer(seconds, pipeline.around.wake)
    alarm.start()
    try:
        return receive(True)
    finally:
        alarm.cancel()


def drain(
    runner: Runner, requests: list[Generate], compile: Compile | None = None
) -> Iterator[StepOutput]:
    """Run `requests` to their ends, starting from an empty cache."""
    pipeline = Pipeline(runner, Surroundings(compile=compile))
    for request in requests:
        if output := pipeline.accept(request):
            yield output
    while not pipeline.idle:
        if output := pipeline.advance():
            yield output

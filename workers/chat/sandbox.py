"""Jinja's sandbox, with bounds on the time and the memory that a template can take."""

import contextlib
import math
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errand import current_errand

MAX_SECONDS = 5.0  # of the processor's time
MAX_CHARACTERS = 2**26  # twice what a request can bring
MAX_POWER_BITS = 2**16
STEPS_A_LOOK = 16  # at the clock, which costs more than a step

_STEP_FILTER = "_in_steps"


class OutOfTime(BaseException):
    """It is no `Exception`, since callers take those for the template's refusal of a chat."""

    def __str__(self) -> str:
        return f"the chat template takes over {MAX_SECONDS:g} s on this conversation"


class _Clock(threading.local):
    """A thread's budget of CPU time, which is spent only while a template runs."""

    seconds_left: float | None = None
    deadline = math.inf
    num_steps = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with time_limit():
            self.deadline = time.thread_time() + (self.seconds_left or 0)
            try:
                yield
            finally:
                self.seconds_left = self.deadline - time.thread_time()

    def step(self) -> None:
        self.num_steps += 1
        if not self.num_steps % STEPS_A_LOOK:
            current_errand().check()
            if time.thread_time() > self.deadline:
                raise OutOfTime


_CLOCK = _Clock()


@contextlib.contextmanager
def time_limit(seconds: float | None = None) -> Iterator[None]:
    """Limits all that this thread renders in the block, unless an outer block has set a limit."""
    outer = _CLOCK.seconds_left
    if outer is None:
        _CLOCK.seconds_left = min(seconds or MAX_SECONDS, MAX_SECONDS)
    try:
        yield
    finally:
        if outer is None:
            _CLOCK.seconds_left = None


class Sandbox(ImmutableSandboxedEnvironment):
    """A template can only go on by looping or by calling, and both look at the clock."""

    intercepted_binops = frozenset(("*", "**"))

    def load(self, source: str, variables: dict[str, Any]) -> Template:
        self.filters[_STEP_FILTER] = _in_steps
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(
                loop.iter, _STEP_FILTER, [], [], None, None, lineno=loop.lineno
            )
        return self.from_string(tree.set_environment(self), variables)  # type: ignore[arg-type]

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _CLOCK.step()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if _is_too_large(operator, left, right) or (
            operator == "*" and _is_too_large(operator, right, left)
        ):
            raise SecurityError(f"the chat template's result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


def render(template: Template, variables: dict[str, Any]) -> str:
    pieces, length = [], 0
    with _CLOCK.running():
        for piece in template.generate(variables):
            if (length := length + len(piece)) > MAX_CHARACTERS:
                raise SecurityError(f"the chat template writes over {MAX_CHARACTERS} characters")
            pieces.append(piece)
    return "".join(pieces)


def _in_steps(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _CLOCK.step()
        yield item


def _is_too_large(operator: str, value: Any, count: Any) -> bool:
    if not isinstance(count, int):
        return False
    if isinstance(value, int):
        bits = value.bit_length()
        return (bits * count if operator == "**" else bits + count.bit_length()) > MAX_POWER_BITS
    return isinstance(value, Sized) and len(value) * count > MAX_CHARACTERS

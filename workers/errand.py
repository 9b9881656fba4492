"""Tells the code deep inside a tokenizer's job whom it works for, and whether they still wait."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar


class Cancelled(BaseException):
    """It is no `Exception`, since callers take those for the refusal of a prompt."""


class Errand:
    """One job's tie to its client. Any thread may cancel it."""

    def __init__(self, tenant: str = "", can_start_over: bool = False) -> None:
        self.tenant = tenant
        self.can_start_over = can_start_over  # with more time, if its template runs out of it
        self._is_cancelled = False
        self._interrupt: Callable[[], object] | None = None
        self._lock = threading.Lock()

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            if self._interrupt:
                self._interrupt()

    def check(self) -> None:
        """Long work calls this between its steps."""
        if self._is_cancelled:
            raise Cancelled

    @contextlib.contextmanager
    def interrupted_by(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """For a wait that has no steps: cancelling calls `interrupt`, which must end it."""
        with self._lock:
            self._interrupt = interrupt
            if self._is_cancelled:
                interrupt()
        try:
            yield
        finally:
            with self._lock:
                self._interrupt = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Makes it this thread's `current_errand`."""
        self.check()
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


_CURRENT: ContextVar[Errand] = ContextVar("errand")


def current_errand() -> Errand:
    """Outside a job, as at start-up, it is one that nobody can cancel."""
    return _CURRENT.get(None) or Errand()

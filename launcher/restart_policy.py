"""When a worker counts as stalled, and whether it may be restarted."""

from collections import deque

from ..frontend.recovery.blame import Crash

FIRST_DELAY = 0.5  # seconds after a restart that failed; it doubles with each further one
MAX_DELAY = 10.0
MIN_SECONDS_TO_RELOAD = 60.0
RELOAD_FACTOR = 5  # times the first start, which may have found the weights in the page cache


class RestartBudget:
    """Limits how often workers restart. A crash counts once no request can have caused it."""

    def __init__(self, max_restarts: int, window: float) -> None:
        self._max_restarts = max_restarts
        self._window = window
        self._crashes: deque[Crash] = deque()

    def refusal(self, crash: Crash, num_failed_starts: int) -> str | None:
        """Counts one more restart, or says why there is none.

        Starts that fail in a row count however long they take, or a large model that can no longer
        load would be tried for ever.
        """
        while self._crashes and self._crashes[0].at <= crash.at - self._window:
            self._crashes.popleft()
        if not self._max_restarts:
            return "--max-restarts is 0"
        if num_failed_starts >= self._max_restarts:
            return f"--max-restarts ({self._max_restarts}) have failed in a row"
        if sum(each.is_the_workers_fault for each in self._crashes) >= self._max_restarts:
            return f"--max-restarts ({self._max_restarts}) were used up within {self._window:g} s"
        self._crashes.append(crash)
        return None


def seconds_before_restart(num_failed_starts: int) -> float:
    """Backs off, since what made a start fail, such as memory still in use, may pass."""
    if not num_failed_starts:
        return 0
    return min(FIRST_DELAY * 2.0 ** min(num_failed_starts - 1, 16), MAX_DELAY)


def seconds_to_reload(stall_timeout: float, first_start_seconds: float) -> float:
    """The time that a restarted worker has to load, during which it answers no probe."""
    return stall_timeout + max(MIN_SECONDS_TO_RELOAD, RELOAD_FACTOR * first_start_seconds)


class StallTimer:
    """How long one worker has left a probe unanswered.

    It keeps running if the work is aborted, or clients that give up early would hide a stall.
    It adds up ticks and reads no clock, so a machine that was suspended sees no stall on waking.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._is_probed = False

    def tick(self, seconds: float, has_work: bool, was_heard: bool) -> bool:
        """Returns whether to send a probe. One is enough until the worker is heard again."""
        if was_heard:
            self.seconds, self._is_probed = 0.0, False
        elif self._is_probed:
            self.seconds += seconds
        wants_probe = has_work and not self._is_probed
        self._is_probed |= wants_probe
        return wants_probe

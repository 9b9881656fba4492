"""Runs slow jobs on pools of threads, so that a short prompt never waits for one."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from ...ipc.prompts import Convert, Converted, PreparePrompt, PromptRefused, Tokenized, TooLong
from ..chat.sandbox import OutOfTime, time_limit

Job = PreparePrompt | Convert
Answer = Tokenized | TooLong | Converted | PromptRefused
PoolName = Literal["long", "grammar", "conversion", "slow template"]

NUM_THREADS: dict[PoolName, int] = {
    "long": 2,
    "grammar": 4,  # a grammar's size says little of the time that it takes
    "conversion": 1,
    "slow template": 4,
}
# A template that needs longer than this starts over in the slow pool.
QUICK_SECONDS = 0.02
QUICK_SECONDS_A_CHARACTER = 1e-6


class ThreadPools:
    def __init__(self, answer: Callable[[Job], Answer], send: Callable[[Answer], None]) -> None:
        self._answer, self._send = answer, send
        self._threads = {pool: ThreadPoolExecutor(count) for pool, count in NUM_THREADS.items()}

    def start(self, job: Job, size: int, pool: PoolName | None) -> None:
        """Answers a job of `size` characters. Without a pool, it does so on the caller's thread."""
        seconds = QUICK_SECONDS + QUICK_SECONDS_A_CHARACTER * size
        if pool is None:
            self._try(job, seconds)
        else:
            self._threads[pool].submit(self._try, job, seconds)

    def _try(self, job: Job, seconds: float | None) -> None:
        answer: Answer
        try:
            with time_limit(seconds):
                answer = self._answer(job)
        except OutOfTime as error:
            if seconds is not None:
                self._threads["slow template"].submit(self._try, job, None)
                return
            answer = PromptRefused(job.id, str(error))
        except Exception as error:  # a template may raise anything
            answer = PromptRefused(job.id, str(error) or type(error).__name__)
        self._send(answer)

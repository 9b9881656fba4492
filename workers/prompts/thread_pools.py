"""Has slow work step aside, so that a short prompt never waits for it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from ...ipc.prompts import Convert, Converted, Refused, Tokenize, Tokenized, TooLong
from ..chat.sandbox import OutOfTime, time_limit

Question = Tokenize | Convert
Answer = Tokenized | TooLong | Converted | Refused
Lane = Literal["long", "grammar", "transcript", "slow template"]

NUM_THREADS: dict[Lane, int] = {
    "long": 2,
    "grammar": 4,  # a grammar's size says little of the time that it takes
    "transcript": 1,
    "slow template": 4,
}
# A template that needs longer than this starts over in the slow lane.
QUICK_SECONDS = 0.02
QUICK_SECONDS_A_CHARACTER = 1e-6


class Lanes:
    def __init__(
        self, answer: Callable[[Question], Answer], send: Callable[[Answer], None]
    ) -> None:
        self._answer, self._send = answer, send
        self._threads = {lane: ThreadPoolExecutor(count) for lane, count in NUM_THREADS.items()}

    def start(self, question: Question, size: int, lane: Lane | None) -> None:
        """Without a lane, on the caller's thread."""
        seconds = QUICK_SECONDS + QUICK_SECONDS_A_CHARACTER * size
        if lane is None:
            self._try(question, seconds)
        else:
            self._threads[lane].submit(self._try, question, seconds)

    def _try(self, question: Question, seconds: float | None) -> None:
        answer: Answer
        try:
            with time_limit(seconds):
                answer = self._answer(question)
        except OutOfTime as error:
            if seconds is not None:
                self._threads["slow template"].submit(self._try, question, None)
                return
            answer = Refused(question.id, str(error))
        except Exception as error:  # a template may raise anything
            answer = Refused(question.id, str(error) or type(error).__name__)
        self._send(answer)

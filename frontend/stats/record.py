"""What is known of one request. All times are of `time.monotonic()`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from aiohttp import web

from ...ipc.sequences import SequenceId
from ..errors import ApiError

Outcome = Literal["completed", "failed", "aborted"]


@dataclass(slots=True, eq=False)
class Timeline:
    """One choice, as the tracker has heard of it."""

    record: Record
    id: SequenceId
    replica: int
    num_prompt_tokens: int
    counts_prompt: bool  # a prompt counts once, however many choices it has
    num_cached_tokens: int = 0
    num_tokens: int = 0  # of output
    num_drafted: int = 0
    num_accepted: int = 0
    launched_at: float | None = None  # when it left the queue
    first_at: float | None = None  # of its first token, or of its end if it asked for none
    last_at: float = 0.0  # of its latest token
    is_replayed: bool = False  # it had left the queue when a worker was replaced


@dataclass(slots=True, eq=False)
class Record:
    """One HTTP request. One that generates nothing has no timelines."""

    id: str
    arrived_at: float
    stream: bool = False
    error: ApiError | None = None
    timelines: list[Timeline] = field(default_factory=list)
    queued_at: float = 0.0
    queue_seconds: float | None = None  # known with `first_at`
    first_at: float | None = None  # of its first reply with output
    last_at: float = 0.0  # of its latest
    num_open: int = 0  # timelines that have not ended
    outcome: Outcome | None = None

    @property
    def num_prompt_tokens(self) -> int:
        return sum(each.num_prompt_tokens for each in self.timelines if each.counts_prompt)

    @property
    def num_cached_tokens(self) -> int:
        return sum(each.num_cached_tokens for each in self.timelines if each.counts_prompt)

    @property
    def num_completion_tokens(self) -> int:
        return sum(each.num_tokens for each in self.timelines)


RECORD = web.RequestKey("record", Record)


def record_of(request: web.Request) -> Record:
    return request[RECORD]

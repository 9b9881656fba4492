"""The one stream of events that every API is translated from."""

import asyncio
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from msgspec import Struct

from ...ipc.replies import Part, TextPart, join_parts
from ...ipc.text import TokenLogprobs
from ..errors import ApiError
from ..stats.record import Record, Timeline
from ..stats.timings import Timings, make_timings

FinishReason = Literal["stop", "length", "tool_calls"]


class Progress(Struct):
    """How far a prompt is computed, as llama.cpp's `prompt_progress`."""

    total: int
    cache: int
    processed: int  # with the cached tokens
    time_ms: int  # since it left the queue


class Event(Struct, gc=False):
    """More of one choice: progress, its echoed prompt, a token (maybe with no text), or its end."""

    choice: int
    text: str
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    token: int | None = None
    progress: Progress | None = None
    # Up to and with this event:
    num_completion_tokens: int = 0  # of the whole request
    num_choice_tokens: int = 0
    time: float = 0.0  # of the choice's latest token
    # If there is reasoning or a call: all that it brings, in order. `text` is that of the parts.
    parts: list[Part] | None = None

    @property
    def all_parts(self) -> list[Part]:
        """Whether or not it is plain text. No part's text is empty."""
        return self.parts or ([TextPart(self.text)] if self.text else [])

    def set_parts(self, parts: list[Part]) -> None:
        self.parts = parts
        self.text = "".join(part.text for part in parts if isinstance(part, TextPart))


@dataclass(slots=True)
class Choice:
    """As far as the listen loop has come, which may be ahead of the reader of the events."""

    prompt: list[int]
    timeline: Timeline
    max_stored_tokens: int | None = None
    output: list[int] = field(default_factory=list)  # with an end token, or a stop string's tokens
    ending: Literal["end_token", "stop_string", "limit"] | None = None
    stop_string: str | None = None
    is_context_full: bool = False
    num_reasoning_tokens: int = 0  # with the think block's markers

    @property
    def num_stored_tokens(self) -> int:
        """What it leaves in the cache. The last token was drawn, but never computed."""
        count = len(self.prompt) + max(len(self.output) - 1, 0)
        return count if self.max_stored_tokens is None else min(count, self.max_stored_tokens)


class Generation:
    """A running request. Iterating gives, each time, all events that came since the time before."""

    def __init__(self, record: Record, choices: list[Choice], reports_progress: bool) -> None:
        self.choices = choices
        self.reports_progress = reports_progress  # for the first choice of each prompt
        self.num_choices = len(choices)
        self.num_prompt_tokens = record.num_prompt_tokens
        self.num_cached_tokens = 0
        self.num_marked_tokens = 0  # of the prompt, ahead of its furthest breakpoint
        self.num_completion_tokens = 0
        self._record = record
        self._outputs = [choice.output for choice in choices]
        self._num_open = len(choices)
        self._events: list[Event] = []
        self._reader: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()

    @property
    def is_exhausted(self) -> bool:
        """Every choice has ended, and the reader has been given all events."""
        return not self._num_open and not self._events

    @property
    def num_reasoning_tokens(self) -> int:
        """Of the completion tokens."""
        return sum(choice.num_reasoning_tokens for choice in self.choices)

    def timings(self, event: Event | None = None) -> Timings:
        """Those of the event's choice as of that event, or without one of the whole request."""
        if event is None:
            return make_timings(self._record.timelines)
        timeline = self.choices[event.choice].timeline
        then = replace(timeline, num_tokens=event.num_choice_tokens, last_at=event.time)
        return make_timings([then])

    def add_token(
        self, choice: int, token: int, text: str, logprobs: list[TokenLogprobs] | None, now: float
    ) -> None:
        """The hot path, so it touches few objects and makes no call that it can spare."""
        output = self._outputs[choice]
        output.append(token)
        self.num_completion_tokens = total = self.num_completion_tokens + 1
        if not self._events:
            self._wake()
        self._events.append(
            Event(choice, text, logprobs, None, token, None, total, len(output), now)
        )

    def add_parts(self, parts: list[Part]) -> None:
        """Those of the token that was just added."""
        self._events[-1].set_parts(parts)

    def add(self, event: Event) -> None:
        """Any event but a token."""
        choice = self.choices[event.choice]
        if event.finish_reason is not None:
            self._num_open -= 1
        event.num_completion_tokens = self.num_completion_tokens
        event.num_choice_tokens = len(choice.output)
        event.time = choice.timeline.last_at
        self._events.append(event)
        self._wake()

    def fail(self, error: ApiError) -> None:
        """The reader gets the events so far, and then the error."""
        self._record.error = self._record.error or error
        self._wake()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Event]:
        while not self._events:
            if not self._num_open:
                raise StopAsyncIteration
            if self._record.error is not None:
                raise self._record.error
            self._reader = self._loop.create_future()
            await self._reader
        events, self._events = self._events, []
        return events

    async def collect(self) -> list[Event]:
        """Read to the end, and join each choice's events into one."""
        choices: list[list[Event]] = [[] for _ in range(self.num_choices)]
        async for events in self:
            for event in events:
                choices[event.choice].append(event)
        joined = [events[-1] for events in choices]
        for last, events in zip(joined, choices, strict=True):
            if any(event.parts for event in events):
                last.set_parts(join_parts([part for event in events for part in event.all_parts]))
            else:
                last.text = "".join(event.text for event in events)
            last.logprobs = [entry for event in events for entry in event.logprobs or ()]
        return joined

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

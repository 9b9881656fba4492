"""The one stream of events that every API is translated from."""

import asyncio
from typing import Literal, Self

from msgspec import Struct

from ..ipc.text import TokenLogprobs
from .errors import ApiError

FinishReason = Literal["stop", "length"]


class Event(Struct, gc=False):
    """More of one choice: its echoed prompt, a token (which may show no text), or its end."""

    choice: int
    text: str
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    num_completion_tokens: int = 0  # of the whole request, up to and with this event


class Generation:
    """A running request. Iterating gives, each time, all events that came since the time before."""

    def __init__(self, num_choices: int, num_prompt_tokens: int) -> None:
        self.num_choices = num_choices
        self.num_prompt_tokens = num_prompt_tokens
        self.num_cached_tokens = 0
        self.num_completion_tokens = 0
        self._num_open = num_choices
        self._events: list[Event] = []
        self._error: ApiError | None = None
        self._reader: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()

    def add(self, event: Event) -> None:
        event.num_completion_tokens = self.num_completion_tokens
        if event.finish_reason is not None:
            self._num_open -= 1
        self._events.append(event)
        self._wake()

    def fail(self, error: ApiError) -> None:
        """The reader gets the events so far, and then the error."""
        self._error = self._error or error
        self._wake()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Event]:
        while not self._events:
            if not self._num_open:
                raise StopAsyncIteration
            if self._error is not None:
                raise self._error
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
        return [
            Event(
                choice,
                "".join(event.text for event in events),
                [entry for event in events for entry in event.logprobs or ()],
                events[-1].finish_reason,
            )
            for choice, events in enumerate(choices)
        ]

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

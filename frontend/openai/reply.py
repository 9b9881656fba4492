"""Sends a generation in the envelope that chat and text completions share."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from aiohttp import web
from msgspec import json

from ..errors import ApiError
from ..generation import Event, Generation
from ..request import Request
from ..wire import event_stream, frame, json_response
from .fields import Streaming

Json = dict[str, Any]


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model_name: str, request: Request, generation: Generation) -> None:
        self._request = request
        self._generation = generation
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": model_name,
        }

    @abstractmethod
    def whole_choice(self, event: Event) -> Json:
        """A choice of a buffered reply."""

    @abstractmethod
    def chunk_choices(self, event: Event) -> list[Json]:
        """What to stream for an event, a chunk for each item."""

    def opening_choices(self) -> list[Json]:
        """What to stream ahead of the first event."""
        return []

    async def send(self, http: web.Request, streaming: Streaming | None) -> web.StreamResponse:
        if streaming is None:
            choices = [self.whole_choice(event) for event in await self._generation.collect()]
            rest = {"object": self.whole_object, "choices": choices, "usage": self._usage()}
            return json_response(self._head | rest)
        async with event_stream(http) as response:
            try:
                await self._stream(response, streaming)
            except ApiError as error:
                await response.write(frame(error.body()))
        return response

    async def _stream(self, response: web.StreamResponse, streaming: Streaming) -> None:
        running_usage = streaming.include_usage and streaming.continuous_usage_stats

        def chunks(choices: list[Json], num_completion_tokens: int = 0) -> bytes:
            usage = self._usage(num_completion_tokens) if running_usage else None
            tail = {"usage": usage} if streaming.include_usage else {}
            return b"".join(frame(self._head | {"choices": [each]} | tail) for each in choices)

        # Most chunks differ only in their text, so what stands around it is rendered once.
        around_text = [
            chunks(self.chunk_choices(Event(choice, "\0"))).rsplit(json.encode("\0"), 1)
            for choice in range(self._generation.num_choices)
        ]
        # The opening waits for the first token, because clients time that by the first chunk.
        data = [chunks(self.opening_choices())]
        async for events in self._generation:
            for event in events:
                if event.logprobs or event.finish_reason or (running_usage and event.text):
                    data.append(chunks(self.chunk_choices(event), event.num_completion_tokens))
                elif event.text:
                    data.append(json.encode(event.text).join(around_text[event.choice]))
            if data:
                await response.write(b"".join(data))
                data.clear()
        if streaming.include_usage:
            data.append(frame(self._head | {"choices": [], "usage": self._usage()}))
        await response.write_eof(b"".join([*data, b"data: [DONE]\n\n"]))

    def _usage(self, num_completion_tokens: int | None = None) -> Json:
        generation = self._generation
        if num_completion_tokens is None:
            num_completion_tokens = generation.num_completion_tokens
        return {
            "prompt_tokens": generation.num_prompt_tokens,
            "completion_tokens": num_completion_tokens,
            "total_tokens": generation.num_prompt_tokens + num_completion_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.num_cached_tokens},
        }


def token_text(piece: bytes) -> str:
    """A token in logprobs. Parts of characters are spelled out, so that they stay distinct."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

"""Reads the chunks of a streamed reply into an exchange."""

from collections.abc import Callable
from typing import Any

from msgspec import DecodeError, Struct, json

from .errors import RequestError
from .exchange import Exchange
from .sse import SseEvent, SseReader

MAX_DETAIL_CHARACTERS = 300

Watcher = Callable[[str, str], None]  # of each chunk's reasoning (or tool calls), and its answer


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(Struct):
    function: _Function | None = None


class _Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None

    @property
    def other_output(self) -> str:
        """Generated tokens that are not part of the answer."""
        functions = [call.function for call in self.tool_calls or [] if call.function]
        calls = "".join((each.name or "") + (each.arguments or "") for each in functions)
        return (self.reasoning_content or self.reasoning or "") + calls


class _Choice(Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Timings(Struct):
    cache_n: int | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None  # llama.cpp's
    object: str | None = None
    error: Any = None


_decoder = json.Decoder(_Chunk)


class ReplyReader:
    def __init__(self, exchange: Exchange, watch: Watcher | None = None) -> None:
        self.is_done = False
        self._watch = watch
        self._exchange = exchange
        self._events = SseReader()
        self._answer: list[str] = []
        self._usage: _Usage | None = None  # the latest, unless output has come since

    def feed(self, received: bytes, time: float) -> None:
        for event in self._events.feed(received):
            if event.data == b"[DONE]":
                self.is_done = True
                return
            self._read(_decode(event), time)

    def finish(self, time: float) -> str:
        """The answer's text, once the stream has ended."""
        exchange = self._exchange
        if not self.is_done:
            try:
                self.feed(b"\n\n\n", time)  # some servers leave the last event open
            except RequestError as error:
                if error.cause != "malformed stream":
                    raise
                raise RequestError("cut stream", "it ended in the middle of an event") from None
        if exchange.finished is None and not self.is_done:
            raise RequestError("cut stream", "it ended with no finish reason and no [DONE]")
        if exchange.finished is None and not exchange.chunk_times:
            raise RequestError("empty stream", "it had no output and no finish reason")
        usage = self._usage
        if usage and usage.prompt_tokens and usage.completion_tokens is not None:
            exchange.prompt_tokens = usage.prompt_tokens
            exchange.output_tokens = usage.completion_tokens
            exchange.has_usage = True
        return "".join(self._answer)

    def _read(self, chunk: _Chunk, time: float) -> None:
        exchange = self._exchange
        for choice in chunk.choices or []:
            answer = (choice.delta.content if choice.delta else choice.text) or ""
            other = choice.delta.other_output if choice.delta else ""
            if output := other + answer:
                tokens = max(1, len(output.split()))  # a floor, since a word takes at least one
                if not exchange.chunk_times:
                    told = chunk.usage.completion_tokens if chunk.usage else None
                    exchange.first_chunk_tokens = told or tokens
                exchange.chunk_times.append(time)
                exchange.output_tokens += tokens
                self._answer.append(answer)
                self._usage = None
                if self._watch:
                    self._watch(other, answer)
            if choice.finish_reason in ("abort", "error"):
                raise RequestError("error in stream", f"finish reason {choice.finish_reason}")
            if choice.finish_reason and exchange.finished is None:
                exchange.finished, exchange.finish_reason = time, choice.finish_reason
        if chunk.timings and chunk.timings.cache_n is not None:
            exchange.cached_tokens = chunk.timings.cache_n
        if chunk.usage:
            self._usage = chunk.usage
            details = chunk.usage.prompt_tokens_details
            if details and details.cached_tokens is not None:
                exchange.cached_tokens = details.cached_tokens


def _decode(event: SseEvent) -> _Chunk:
    if not event.is_error:
        try:
            chunk = _decoder.decode(event.data)
        except (DecodeError, UnicodeError) as error:
            raise RequestError("malformed stream", str(error)) from None
        if not chunk.error and chunk.object != "error":
            return chunk
    raise RequestError("error in stream", error_message(event.data))


def error_message(body: bytes) -> str:
    """The sentence inside an error body, wherever servers are known to put it."""
    try:
        value = json.decode(body)
    except (DecodeError, UnicodeError):
        value = body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(value, dict) and value.get(key):
            value = value[key]
    return " ".join(str(value).split())[:MAX_DETAIL_CHARACTERS]

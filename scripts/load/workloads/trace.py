"""Workloads from JSON Lines files."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import DecodeError, Meta, Struct, ValidationError, convert, json

from ...client.client import Endpoint
from ...client.errors import CommandError
from ...client.exchange import Message, RequestSpec, message
from ..files import read_lines
from ..traffic import Conversation
from .filler import Filler, words
from .scenarios import Span

MAX_TOKENS = 10_000_000
TAG_WORDS = 4

Count = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]


class _Part(Struct):
    text: str = ""


class _MessageShape(Struct):
    """What we read of a message, which is sent with all its fields."""

    role: str
    content: str | list[_Part] | None = None


class TraceLine(Struct):
    prompt: Annotated[str, Meta(min_length=1)] | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    prompt_tokens: Count | None = None
    output_tokens: Count | None = None
    max_tokens: Count | None = None
    timestamp: Annotated[float, Meta(ge=0, le=1e15)] | None = None


@dataclass(frozen=True)
class Trace:
    path: Path
    lines: list[TraceLine]  # in order of time
    ignored_fields: list[str]
    output_tokens: Span  # for lines that do not say
    is_swept: bool = False

    @property
    def has_timestamps(self) -> bool:
        return self.lines[0].timestamp is not None

    def offsets(self, speed: float) -> list[float]:
        times = [line.timestamp or 0.0 for line in self.lines]
        return [(time - times[0]) / speed for time in times]

    def conversations(
        self, filler: Filler, seed: int, level: str, requests: int | None
    ) -> Iterator[Conversation]:
        lengths, rng = random.Random(f"{seed} lengths"), random.Random(f"{seed} {level}")
        # It keeps the levels of a sweep out of each other's cache, and keeps sharing within each.
        tag = f"{words(TAG_WORDS, rng)}\n"
        for line in itertools.islice(self.lines, requests):
            if line.prompt_tokens:
                messages = [message("user", filler.first_text(line.prompt_tokens, rng))]
            else:
                messages = line.messages or [message("user", line.prompt or "")]
                if self.is_swept:
                    messages = [_tagged(messages[0], tag), *messages[1:]]
            limit = line.output_tokens or line.max_tokens or self.output_tokens.draw(lengths)
            yield [RequestSpec(messages, limit)]

    def __str__(self) -> str:
        span = f" over {self.offsets(1)[-1]:,.1f} s" if self.has_timestamps else ""
        return f"trace {self.path}, {len(self.lines)} requests{span}"


def read_trace(path: Path, endpoint: Endpoint, output_tokens: Span, is_swept: bool) -> Trace:
    lines: list[TraceLine] = []
    fields: set[str] = set()
    for number, text in read_lines(path).items():
        try:
            record = json.decode(text, type=dict[str, Any])
            line = convert(record, TraceLine, strict=False)  # so that 128.0 and "128" are 128
            _check(line, lines[0] if lines else line, endpoint)
        except ValidationError as error:
            raise CommandError(f"{path}, line {number}: {error}") from None
        except (DecodeError, RecursionError) as error:
            raise CommandError(
                f"{path}, line {number}: {error}; a trace has one JSON object on each line"
            ) from None
        lines.append(line)
        fields.update(record)
    lines.sort(key=lambda line: line.timestamp or 0.0)
    ignored = sorted(fields.difference(TraceLine.__struct_fields__))
    return Trace(path, lines, ignored, output_tokens, is_swept)


def _check(line: TraceLine, first: TraceLine, endpoint: Endpoint) -> None:
    if sum(each is not None for each in (line.prompt, line.messages, line.prompt_tokens)) != 1:
        raise ValidationError("needs exactly one of `prompt`, `messages` and `prompt_tokens`")
    if line.output_tokens and line.max_tokens:
        raise ValidationError("`output_tokens` and `max_tokens` are the same thing; give one")
    if (line.timestamp is None) != (first.timestamp is None):
        raise ValidationError("either every line has a `timestamp` or none has")
    if line.messages:
        if endpoint != "chat":
            raise ValidationError("`messages` needs --endpoint chat")
        try:
            convert(line.messages, list[_MessageShape])
        except ValidationError as error:
            raise ValidationError(f"in `messages`: {error}") from None


def _tagged(first: Message, tag: str) -> Message:
    content = first.get("content") or ""
    if isinstance(content, str):
        return first | {"content": tag + content}
    return first | {"content": [{"type": "text", "text": tag}, *content]}

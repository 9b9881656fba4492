"""Workloads from JSON Lines files."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import DecodeError, Meta, Struct, ValidationError, convert, json

from .client import Endpoint
from .errors import LoadError
from .exchange import Message, Request, message
from .files import read_lines
from .filler import Filler, words
from .scenarios import Span
from .traffic import Conversation

MAX_TOKENS = 10_000_000
TAG_WORDS = 4

Count = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]


class Part(Struct):
    text: str = ""


class MessageShape(Struct):
    """What we read of a message, which is sent with all its fields."""

    role: str
    content: str | list[Part] | None = None


class Line(Struct):
    prompt: Annotated[str, Meta(min_length=1)] | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    prompt_tokens: Count | None = None
    output_tokens: Count | None = None
    max_tokens: Count | None = None
    timestamp: Annotated[float, Meta(ge=0, le=1e15)] | None = None


@dataclass(frozen=True)
class Trace:
    path: Path
    lines: list[Line]  # in order of time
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
        lengths, chance = random.Random(f"{seed} lengths"), random.Random(f"{seed} {level}")
        # It keeps the levels of a sweep out of each other's cache, and keeps sharing within each.
        tag = f"{words(TAG_WORDS, chance)}\n"
        for line in itertools.islice(self.lines, requests):
            if line.prompt_tokens:
                messages = [message("user", filler.first_text(line.prompt_tokens, chance))]
            else:
                messages = line.messages or [message("user", line.prompt or "")]
                if self.is_swept:
                    messages = [_tagged(messages[0], tag), *messages[1:]]
            limit = line.output_tokens or line.max_tokens or self.output_tokens.draw(lengths)
            yield [Request(messages, limit)]

    def __str__(self) -> str:
        span = f" over {self.offsets(1)[-1]:,.1f} s" if self.has_timestamps else ""
        return f"trace {self.path}, {len(self.lines)} requests{span}"


def read_trace(path: Path, endpoint: Endpoint, output_tokens: Span, is_swept: bool) -> Trace:
    lines: list[Line] = []
    fields: set[str] = set()
    for number, text in read_lines(path).items():
        try:
            record = json.decode(text, type=dict[str, Any])
            line = convert(record, Line, strict=False)  # so that 128.0 and "128" are 128
            _check(line, lines[0] if lines else line, endpoint)
        except ValidationError as error:
            raise LoadError(f"{path}, line {number}: {error}") from None
        except (DecodeError, RecursionError) as error:
            raise LoadError(
                f"{path}, line {number}: {error}; a trace has one JSON object on each line"
            ) from None
        lines.append(line)
        fields.update(record)
    lines.sort(key=lambda line: line.timestamp or 0.0)
    ignored = sorted(fields.difference(Line.__struct_fields__))
    return Trace(path, lines, ignored, output_tokens, is_swept)


def _check(line: Line, first: Line, endpoint: Endpoint) -> None:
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
            convert(line.messages, list[MessageShape])
        except ValidationError as error:
            raise ValidationError(f"in `messages`: {error}") from None


def _tagged(first: Message, tag: str) -> Message:
    content = first.get("content") or ""
    if isinstance(content, str):
        return first | {"content": tag + content}
    return first | {"content": [{"type": "text", "text": tag}, *content]}

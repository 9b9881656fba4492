"""A request to send, and its measured outcome. Every time is in seconds on the clock `now`."""

import time
from array import array
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

Message = dict[str, Any]
Tool = dict[str, Any]

now = time.perf_counter  # monotonic, and finer than the event loop's milliseconds


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


@dataclass(frozen=True, slots=True)
class RequestSpec:
    messages: list[Message]
    max_tokens: int | None
    tools: list[Tool] | None = None


@dataclass(slots=True)
class Exchange:
    """The times and token counts of one request and its reply."""

    due: float  # latencies count from here, so a late start cannot flatter the server
    ended: float = 0.0
    chunk_times: "array[float]" = field(default_factory=lambda: array("d"))  # those with output
    finished: float | None = None  # when the finish reason came, with the last token
    finish_reason: str | None = None
    first_chunk_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    output_tokens: int = 0
    has_usage: bool = False  # without it, the counts are estimates from the text
    cause: str | None = None  # of its failure
    detail: str = ""

    @property
    def first_token(self) -> float:
        return self.chunk_times[0] if self.chunk_times else self.finished or self.ended

    @property
    def ttft(self) -> float:
        return self.first_token - self.due

    @property
    def latency(self) -> float:
        return self.ended - self.due

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.chunk_times)]

    @property
    def decode_tokens(self) -> int:
        """A reply that came in one chunk says nothing about the pace of decoding."""
        if len(self.chunk_times) < 2:
            return 0
        return max(0, self.output_tokens - self.first_chunk_tokens)

    @property
    def decode_seconds(self) -> float:
        if not self.decode_tokens:
            return 0.0
        return max(self.chunk_times[-1], self.finished or 0.0) - self.first_token

    @property
    def tpot(self) -> float | None:
        return self.decode_seconds / self.decode_tokens if self.decode_tokens else None

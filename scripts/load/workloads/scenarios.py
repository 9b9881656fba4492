"""The made-up workloads of `stoker bench`."""

import itertools
import random
from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from ...client.exchange import Message, RequestSpec, Tool, message
from ..traffic import Conversation
from .filler import Filler
from .tools import call_and_result, make_tools

ScenarioName = Literal["random", "shared-prefix", "multi-turn", "agents"]


class Span(NamedTuple):
    """A length that is drawn evenly from a range."""

    lowest: int
    highest: int

    def draw(self, rng: random.Random) -> int:
        return rng.randint(self.lowest, self.highest)

    def __str__(self) -> str:
        return f"{self.lowest}" if self.lowest == self.highest else f"{self.lowest}-{self.highest}"


class Scenario(Struct, frozen=True, kw_only=True):
    name: ScenarioName
    prompt_tokens: Span
    output_tokens: Span
    prefix_tokens: int = 0
    prefixes: int = 1
    turns: int = 1
    think_time: float = 0.0
    tool_calls: int = 0  # in each turn

    @property
    def num_requests(self) -> int:
        """Of one conversation."""
        return self.turns * (1 + self.tool_calls)

    def conversations(
        self, filler: Filler, seed: int, level: str, requests: int | None
    ) -> Iterator[Conversation]:
        """Every level has the same lengths, to compare, and its own words, to miss the cache."""
        lengths, rng = random.Random(f"{seed} lengths"), random.Random(f"{seed} {level}")
        openings = [self._opening(filler, rng) for _ in range(self.prefixes)]
        starts = itertools.count(0, self.num_requests)
        for start, (system, tools) in zip(starts, itertools.cycle(openings), strict=False):
            if requests is not None and start >= requests:
                return
            conversation: Conversation = []
            num_left = self.num_requests if requests is None else requests - start
            for number in range(min(self.num_requests, num_left)):
                write = filler.text if number else filler.first_text
                text = write(self.prompt_tokens.draw(lengths), rng)
                if not number:
                    messages = [*system, message("user", text)]
                elif not tools:
                    messages = [message("user", text)]
                elif number % (1 + self.tool_calls):
                    messages = call_and_result(tools, text, rng)
                else:
                    answer = filler.text(conversation[-1].max_tokens or 1, rng)
                    messages = [message("assistant", answer), message("user", text)]
                conversation.append(RequestSpec(messages, self.output_tokens.draw(lengths), tools))
            yield conversation

    def _opening(
        self, filler: Filler, rng: random.Random
    ) -> tuple[list[Message], list[Tool] | None]:
        """The system message, if any, and an agent's tools, which take half of the prefix."""
        if not self.prefix_tokens:
            return [], None
        tool_tokens = self.prefix_tokens // 2 if self.tool_calls else 0
        system = message("system", filler.text(self.prefix_tokens - tool_tokens, rng))
        return [system], make_tools(tool_tokens, filler, rng) if self.tool_calls else None

    def __str__(self) -> str:
        parts = [self.name, f"{self.prompt_tokens} prompt and {self.output_tokens} output tokens"]
        if self.turns > 1:
            parts.append(f"{self.turns} turns with {self.think_time:g} s between them")
        if self.tool_calls:
            parts.append(f"{self.tool_calls} tool call{'s' * (self.tool_calls > 1)} a turn")
        if self.prefix_tokens:
            which = "a prefix" if self.prefixes == 1 else f"one of {self.prefixes} prefixes"
            parts.append(f"after {which} of {self.prefix_tokens} tokens")
        return ", ".join(parts)

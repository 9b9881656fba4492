"""The made-up workloads of `stoker bench`."""

import itertools
import random
from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from ...client.exchange import RequestSpec, message
from ..traffic import Conversation
from .filler import Filler

ScenarioName = Literal["random", "shared-prefix", "multi-turn"]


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

    def conversations(
        self, filler: Filler, seed: int, level: str, requests: int | None
    ) -> Iterator[Conversation]:
        """Every level has the same lengths, to compare, and its own words, to miss the cache."""
        lengths, rng = random.Random(f"{seed} lengths"), random.Random(f"{seed} {level}")
        prefixes = [
            [message("system", filler.text(self.prefix_tokens, rng))]
            for _ in range(self.prefixes if self.prefix_tokens else 0)
        ]
        starts = itertools.count(0, self.turns)
        for start, opening in zip(starts, itertools.cycle(prefixes or [[]]), strict=False):
            if requests is not None and start >= requests:
                return
            conversation: Conversation = []
            for _ in range(self.turns if requests is None else min(self.turns, requests - start)):
                write = filler.text if conversation else filler.first_text
                question = message("user", write(self.prompt_tokens.draw(lengths), rng))
                messages = [question] if conversation else [*opening, question]
                conversation.append(RequestSpec(messages, self.output_tokens.draw(lengths)))
            yield conversation

    def __str__(self) -> str:
        parts = [self.name, f"{self.prompt_tokens} prompt and {self.output_tokens} output tokens"]
        if self.turns > 1:
            parts.append(f"{self.turns} turns with {self.think_time:g} s between them")
        if self.prefix_tokens:
            which = "a prefix" if self.prefixes == 1 else f"one of {self.prefixes} prefixes"
            parts.append(f"after {which} of {self.prefix_tokens} tokens")
        return ", ".join(parts)

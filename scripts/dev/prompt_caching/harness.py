"""What the parts of the benchmark share."""

import random
from dataclasses import dataclass, field


@dataclass
class Setup:
    server_flags: list[str]
    words: dict[int, str]  # by token: each is one, with a space ahead of it
    rng: random.Random = field(default_factory=lambda: random.Random(0))

    def fresh_tokens(self, count: int) -> list[int]:
        return self.rng.choices(sorted(self.words), k=count)

    def fresh_text(self, num_tokens: int) -> str:
        return "".join(self.words[token] for token in self.fresh_tokens(num_tokens))


def show(label: str, value: str) -> None:
    print(f"  {label:<44}{value}", flush=True)

"""What key A sends to take more than its share of a server, and the server that it is sized for."""

import random
from dataclasses import dataclass
from itertools import count

from ...load.workloads.filler import words
from .cases import CHAT, COMPLETIONS, NATIVE, Json

KEY_A, KEY_B = "soak-key-of-tenant-a", "soak-key-of-tenant-b"
PINS = "/v1/prompts"
POOL_TOKENS, PLACES, QUEUE_PLACES = 10240, 32, 500
TENANT_FLAGS = [
    *("--api-key", f"{KEY_A},{KEY_B}", "--num-tokens", str(POOL_TOKENS)),
    *("--max-running-requests", str(PLACES), "--max-queued-requests", str(QUEUE_PLACES)),
]
_seeds = count()


@dataclass(frozen=True)
class Load:
    name: str
    path: str
    bodies: list[Json]
    is_abandoned: bool = False  # once B is done, since it would run for minutes
    at_once: int = 1000

    @property
    def refusals(self) -> tuple[int, ...]:
        return (400, 409, 429) if self.path == PINS else (400, 429)


def new_tokens(length: int) -> list[int]:
    """A prompt that no cache holds."""
    return random.Random(next(_seeds)).choices(range(100, 250), k=length)


def with_schema(schema: Json) -> Json:
    wanted = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    messages = [{"role": "user", "content": "Hi"}]
    return {"messages": messages, "max_tokens": 1, "response_format": wanted}


def completion(prompt_tokens: int, reply_tokens: int) -> Json:
    return {"prompt": new_tokens(prompt_tokens), "max_tokens": reply_tokens, "ignore_eos": True}


def well_behaved_load() -> Load:
    """One user keeps every place busy."""
    bodies = [completion(128, 16 + number % 32) for number in range(1000)]
    return Load("well-behaved", COMPLETIONS, bodies, is_abandoned=True, at_once=PLACES)


def hostile_loads() -> list[Load]:
    """The pins come last, since they stay. The second lot replaces the first."""
    megabyte = words(250_000, random.Random(0))[: 10**6]
    wide = {"prompt": [new_tokens(8000) for _ in range(16)], "n": 128, "max_tokens": 1}
    probs = {"prompt": "hi", "n_probs": 100, "n_cmpl": 64, "n_predict": 400, "ignore_eos": True}
    echo = completion(500, 1) | {"echo": True, "logprobs": 20, "n": 128}
    urgent = completion(4, 2000) | {"n": PLACES, "priority": -1}
    too_long = [{"prompt": f"{number} {megabyte}"} for number in range(20)]
    tiny_pins = [{"name": f"pin-{number}", "prompt": "Hi"} for number in range(10_000)]
    pins = [
        {"name": f"pin-{number}", "prompt": words(50, random.Random(number))}
        for number in range(POOL_TOKENS // 2 // 50)
    ]
    return [
        Load("16 x 8,000 tokens, n 128", COMPLETIONS, [wide] * 6, is_abandoned=True),
        Load("n_probs 100, n_cmpl 64", NATIVE, [probs]),
        Load("echo, logprobs 20, n 128", COMPLETIONS, [echo]),
        Load("a batch of 30 x 1 MB", COMPLETIONS, [{"prompt": [megabyte] * 30}]),
        Load("a user in every place", COMPLETIONS, _users(PLACES, 4, 2000), is_abandoned=True),
        Load("n of all places, priority -1", COMPLETIONS, [urgent], is_abandoned=True),
        Load("400 users queue", COMPLETIONS, _users(400, 2, 2)),
        Load("40 users' short prompts", COMPLETIONS, _users(40, 64, 1)),
        Load("30 schemas of 2,000 branches", CHAT, _schemas(30, 2000), is_abandoned=True),
        Load("20 prompts of 1 MB", COMPLETIONS, too_long),
        Load("a full queue", COMPLETIONS, _users(QUEUE_PLACES + 100, 4, 2000), is_abandoned=True),
        Load("pins of half the pool", PINS, pins, at_once=16),
        Load("10,000 tiny pins", PINS, tiny_pins, at_once=16),
    ]


def _users(number: int, prompt_tokens: int, reply_tokens: int) -> list[Json]:
    return [completion(prompt_tokens, reply_tokens) | {"user": str(user)} for user in range(number)]


def _schemas(number: int, branches: int) -> list[Json]:
    def branch(value: str) -> Json:
        return {"type": "object", "properties": {"k": {"const": value}}, "required": ["k"]}

    return [
        with_schema({"oneOf": [branch(f"{schema}-{each}") for each in range(branches)]})
        for schema in range(number)
    ]

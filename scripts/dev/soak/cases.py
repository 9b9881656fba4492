"""The requests that the soak sends. Each good one has a single right reply."""

import json
import random
from dataclasses import dataclass
from typing import Any

from ...load.workloads.filler import words

Json = dict[str, Any]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES, NATIVE = "/v1/messages", "/v1/responses", "/completion"

RULES = "You are a guide. Use some of these words: " + words(120, random.Random(0))
PIN = {"name": "rules", "messages": [{"role": "system", "content": RULES}]}
STORY = "A list of things: " + words(90, random.Random(1)) + ".\nOnce upon a time"
QUESTIONS = [
    "Why is the sky blue?",
    "Tell me about lighthouses.",
    "Écris une phrase sur l'été, avec des émojis 🦊.",
    "How do I sort a list in Python?",
    "Where should I go in spring?",
]
PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "days": {"enum": [1, 2, 3]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOL = {"name": "book", "description": "Books a trip.", "strict": True}
STOPS = [".\n", " and the", "never said"]


@dataclass(frozen=True)
class Case:
    name: str
    path: str
    body: Json


TINY = Case("tiny", COMPLETIONS, {"prompt": "Hello", "max_tokens": 2, "temperature": 0})


def good_cases() -> list[Case]:
    rng, cases = random.Random(2), []
    for manner in ("greedy", "seeded"):
        for name, path, body in _kinds(rng):
            seeded = {"temperature": 0.9, "top_p": 0.95, "seed": rng.randrange(10**6)}
            sampling = {"temperature": 0} if manner == "greedy" else seeded
            cases.append(Case(f"{manner} {name}", path, body | sampling))
    return cases


def _kinds(rng: random.Random) -> list[tuple[str, str, Json]]:
    def ask(*ahead: Any) -> Json:
        question = {"role": "user", "content": rng.choice(QUESTIONS)}
        return {"messages": [*ahead, question], "max_tokens": rng.randint(30, 60)}

    def respond() -> Json:
        return {"input": rng.choice(QUESTIONS), "max_output_tokens": 50}

    rules, function = {"role": "system", "content": RULES}, TOOL | {"parameters": PLACE}
    call = {"tool_choice": "required", "parallel_tool_calls": False}
    schema = {"type": "json_schema", "json_schema": {"schema": PLACE}}
    use = {"tools": [TOOL | {"input_schema": PLACE}], "tool_choice": {"type": "any"}}
    story = {"prompt": STORY, "max_tokens": 40}
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "min_tokens": 20}
    return [
        ("chat under the pin", CHAT, ask(rules)),
        ("chat with two choices", CHAT, ask() | {"n": 2}),
        ("chat with stop strings", CHAT, ask(rules) | {"stop": STOPS}),
        ("chat with penalties", CHAT, ask() | penalties),
        ("chat with a tool", CHAT, ask() | call | {"tools": [{"function": function}]}),
        ("chat with a schema", CHAT, ask() | {"response_format": schema}),
        ("long completion", COMPLETIONS, story | {"max_tokens": 200, "ignore_eos": True, "n": 3}),
        ("completion with stop strings", COMPLETIONS, story | {"stop": STOPS}),
        ("completion with a regex", COMPLETIONS, story | {"regex": r"( [a-zé]{1,9}){12}\."}),
        ("message", MESSAGES, ask() | {"system": RULES, "stop_sequences": STOPS}),
        ("message with a tool", MESSAGES, ask() | use),
        ("response", RESPONSES, respond() | {"instructions": RULES}),
        (
            "response with a tool",
            RESPONSES,
            respond() | call | {"tools": [{"type": "function"} | function]},
        ),
        ("llama.cpp completion", NATIVE, {"prompt": STORY, "n_predict": 40, "stop": STOPS}),
    ]


def bad_requests() -> list[tuple[str, bytes]]:
    """Paths and bodies that must get a 4xx."""
    hello = {"messages": [{"role": "user", "content": "Hi"}]}
    bodies: list[tuple[str, Json]] = [
        (CHAT, hello | {"temperature": -1}),
        (CHAT, hello | {"logit_bias": {"99999999": 1}, "stream": True}),
        (CHAT, hello | {"regex": "(unclosed"}),
        (CHAT, {"messages": [{"role": "user", "content": "word " * 20_000}]}),
        (COMPLETIONS, {"prompt": [-3]}),
        (COMPLETIONS, {"prompt": "Hi", "n": 10**6}),
        (MESSAGES, hello),
        (RESPONSES, {"input": "Hi", "previous_response_id": "resp_1"}),
        (NATIVE, {"prompt": "Hi", "grammar": "root ::= ("}),
        ("/v1/prompts", {"name": ""}),
        ("/v1/nothing", hello),
    ]
    raw = [(CHAT, b'{"messages": ['), (CHAT, b"[" * 100_000), (NATIVE, b"\xff\xfe")]
    return [(path, json.dumps(body).encode()) for path, body in bodies] + raw

"""Makes up an agent's tools, and calls to them that need nothing of the model."""

import json
import random

from ...client.exchange import Message, Tool, message
from .filler import WORDS, Filler, words

NUM_TOOLS = 8
SCHEMA_TOKENS = 50  # roughly, of a tool without its description
PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


def make_tools(tokens: int, filler: Filler, rng: random.Random) -> list[Tool]:
    length = tokens / NUM_TOOLS - SCHEMA_TOKENS
    functions = [
        {"name": f"{word}_tool", "description": filler.text(length, rng), "parameters": PARAMETERS}
        for word in rng.sample(WORDS, NUM_TOOLS)
    ]
    return [{"type": "function", "function": function} for function in functions]


def call_and_result(tools: list[Tool], result: str, rng: random.Random) -> list[Message]:
    id = f"{rng.randrange(10**9):09}"  # Mistral's templates want nine characters
    arguments = json.dumps({"query": words(4, rng)})
    function = {"name": rng.choice(tools)["function"]["name"], "arguments": arguments}
    call = {"id": id, "type": "function", "function": function}
    return [
        message("assistant", "") | {"tool_calls": [call]},
        message("tool", result) | {"tool_call_id": id},
    ]

"""A streamed chat, with the time at which each token came."""

import json
import time
from dataclasses import dataclass
from typing import Any

from ...load.errors import LoadError
from ..serving import Server


@dataclass
class Reply:
    sent_at: float
    token_times: list[float]
    logprobs: list[float]
    num_prompt_tokens: int
    num_cached_tokens: int

    @property
    def first_token_seconds(self) -> float:
        return self.token_times[0] - self.sent_at


async def chat(server: Server, question: str, max_tokens: int, **fields: Any) -> Reply:
    body = fields | {
        "messages": [{"role": "user", "content": question}],
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": True,  # so that every token has a chunk, even one that shows no text
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    sent_at, times, logprobs, chunk = time.perf_counter(), [], [], {}
    async with server.session.post("/v1/chat/completions", json=body) as response:
        async for line in response.content:
            if line.startswith((b"data: {", b"{")):
                chunk = json.loads(line.removeprefix(b"data: "))
                for choice in chunk.get("choices", ()):
                    for entry in (choice["logprobs"] or {}).get("content", ()):
                        times.append(time.perf_counter())
                        logprobs.append(entry["logprob"])
    if len(times) != max_tokens or not (usage := chunk.get("usage")):
        raise LoadError(f"after {len(times)} of {max_tokens} tokens came {chunk}")
    num_cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Reply(sent_at, times, logprobs, usage["prompt_tokens"], num_cached)

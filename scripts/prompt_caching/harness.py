"""A server in real processes, and timed requests to it."""

import contextlib
import json
import random
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from ..load.own_server import own_server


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


@dataclass
class Server:
    session: aiohttp.ClientSession
    log: list[tuple[float, str]]  # up to the line that says it is ready, in seconds since its start

    def logged(self, pattern: str) -> tuple[float, re.Match[str]]:
        return next((at, match) for at, line in self.log if (match := re.search(pattern, line)))

    async def post(self, path: str, **body: Any) -> Any:
        async with self.session.post(path, json=body) as response:
            if response.status != 200:
                raise RuntimeError(await response.text())
            return await response.json()

    async def chat(self, question: str, max_tokens: int, **fields: Any) -> Reply:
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
        async with self.session.post("/v1/chat/completions", json=body) as response:
            async for line in response.content:
                if line.startswith((b"data: {", b"{")):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    for choice in chunk.get("choices", ()):
                        for entry in (choice["logprobs"] or {}).get("content", ()):
                            times.append(time.perf_counter())
                            logprobs.append(entry["logprob"])
        if len(times) != max_tokens or not (usage := chunk.get("usage")):
            raise RuntimeError(f"after {len(times)} of {max_tokens} tokens came {chunk}")
        num_cached = usage["prompt_tokens_details"]["cached_tokens"]
        return Reply(sent_at, times, logprobs, usage["prompt_tokens"], num_cached)


@dataclass
class Setup:
    flags: list[str]
    words: dict[int, str]  # by token: each is one, with a space ahead of it
    rng: random.Random = field(default_factory=lambda: random.Random(0))

    def fresh_tokens(self, count: int) -> list[int]:
        return self.rng.choices(sorted(self.words), k=count)

    def fresh_text(self, num_tokens: int) -> str:
        return "".join(self.words[token] for token in self.fresh_tokens(num_tokens))

    @contextlib.asynccontextmanager
    async def serve(self, *flags: object) -> AsyncIterator[Server]:
        started_at, log = time.perf_counter(), []

        def note(line: str) -> None:
            log.append((time.perf_counter() - started_at, line))

        async with (
            own_server([*self.flags, *map(str, flags)], note) as url,
            aiohttp.ClientSession(
                url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
            ) as session,
        ):
            yield Server(session, log)


def show(label: str, value: str) -> None:
    print(f"  {label:<44}{value}", flush=True)

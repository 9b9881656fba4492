"""The same workloads through the whole server, streamed over HTTP."""

import asyncio
import json
import re
import sys
import time
from collections.abc import Iterator
from functools import partial

import aiohttp

from ...ipc.sequences import Generate
from ..load.own_server import own_server
from .findings import Finding, rate, within
from .shapes import model_folder
from .workloads import BATCH, ONE_STREAM, Workload

NUM_GRAMMARS = 20


def check() -> Iterator[Finding]:
    for name, workload in (("one stream", ONE_STREAM), ("batch", BATCH)):
        yield from asyncio.run(serve(name, workload, "cuda"))


async def serve(name: str, workload: Workload, backend: str) -> list[Finding]:
    with model_folder(workload.config) as folder:
        flags = ["--model", folder, "--dummy-weight", "--backend", backend]
        start = time.perf_counter()
        async with own_server(flags, partial(print, file=sys.stderr)) as url:
            seconds = round(time.perf_counter() - start, 1)
            rates = [await measure(url, workload.requests(run)) for run in range(2)]
            return [
                {"name": f"{name}, start-up", "seconds": seconds},
                rate(f"{name}, served", rates, workload.h100_target),
                within(f"{name}, replies outside their grammar", await ungrammatical(url), 0),
            ]


async def ungrammatical(url: str) -> int:
    """Each request has a pattern of its own, and random weights would never keep to it."""

    async def breaks(index: int) -> bool:
        pattern = f"{index}:[a-f]{{{5 + index}}}"
        body = {"prompt": [7] * (1 + index), "max_tokens": 64, "guided_regex": pattern}
        async with session.post("/v1/completions", json=body) as response:
            return not re.fullmatch(pattern, (await response.json())["choices"][0]["text"])

    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        return sum(await asyncio.gather(*map(breaks, range(NUM_GRAMMARS))))


async def measure(url: str, requests: list[Generate]) -> float:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        start = time.perf_counter()
        counts = await asyncio.gather(*(_stream(session, request) for request in requests))
        return sum(counts) / (time.perf_counter() - start)


async def _stream(session: aiohttp.ClientSession, request: Generate) -> int:
    body = {
        "prompt": request.prompt,
        "max_tokens": request.max_tokens,
        "temperature": request.sampling.temperature,
        "seed": request.sampling.seed,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    async with session.post("/v1/completions", json=body) as response:
        events = (await response.read()).decode().split("\n\n")
    if events[-2:] != ["data: [DONE]", ""]:
        raise RuntimeError(f"a stream ended with {events[-2:]}")
    count: int = json.loads(events[-3].removeprefix("data: "))["usage"]["completion_tokens"]
    if count != request.max_tokens:
        raise RuntimeError(f"{count} tokens came of {request.max_tokens}")
    return count

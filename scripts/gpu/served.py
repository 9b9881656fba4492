"""The same workloads through the whole server, streamed over HTTP."""

import asyncio
import json
import sys
import time
from collections.abc import Iterator
from functools import partial

import aiohttp

from ...ipc.sequences import Generate
from ..load.own_server import own_server
from .findings import Finding, rate
from .shapes import model_folder
from .workloads import BATCH, ONE_STREAM, Workload


def check() -> Iterator[Finding]:
    for name, workload in (("one stream", ONE_STREAM), ("batch", BATCH)):
        yield rate(f"{name}, served", asyncio.run(serve(workload, "cuda")), workload.h100_target)


async def serve(workload: Workload, backend: str) -> list[float]:
    with model_folder(workload.config) as folder:
        flags = ["--model", folder, "--dummy-weight", "--backend", backend]
        async with own_server(flags, partial(print, file=sys.stderr)) as url:
            return [await measure(url, workload.requests(run)) for run in range(2)]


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

"""The same workloads through the whole server, streamed over HTTP."""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import aiohttp

from ...ipc.sequences import Generate
from .findings import Finding, rate
from .shapes import Config, model_folder
from .workloads import BATCH, ONE_STREAM

SERVE = "import sys; from stoker.cli.main import main; sys.exit(main())"


def check() -> Iterator[Finding]:
    for name, workload in (("one stream", ONE_STREAM), ("batch", BATCH)):
        with _server(workload.config) as url:
            rates = [asyncio.run(measure(url, workload.requests(run))) for run in range(2)]
        yield rate(f"{name}, served", rates, workload.h100_target)


@contextmanager
def _server(config: Config, backend: str = "cuda") -> Iterator[str]:
    with model_folder(config) as folder, tempfile.NamedTemporaryFile() as log:
        flags = ["--model", folder, "--dummy-weight", "--backend", backend, "--port", "0"]
        command = [sys.executable, "-c", SERVE, "serve", *flags]
        with subprocess.Popen(command, stdout=log, stderr=log) as server:
            try:
                while not (ready := re.search(r"ready on (http://[\d.]+:\d+)", _text(log.name))):
                    if server.poll() is not None:
                        raise RuntimeError(f"the server ended: {_text(log.name)[-2000:]}")
                    time.sleep(0.1)
                yield ready[1]
            finally:
                server.terminate()


def _text(path: str) -> str:
    return Path(path).read_text(errors="replace")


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

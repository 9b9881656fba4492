"""Measures the scheduler alone, then the whole pipeline beside a bare aiohttp server."""

import argparse
import asyncio
import gc
import json
import multiprocessing
import random
import socket
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from ....engine.engine import run_to_completion
from ....ipc.sampling import Sampling
from ....ipc.sequences import Generate
from ...client.sse import SseReader
from . import NUM_STREAMS, OUTPUT_LENGTH, PROMPT_LENGTH, VOCAB_SIZE
from .instant import LIKE_A_GPU, TOKEN, InstantRunner
from .servers import run_bare, run_stoker

NUM_ROUNDS = 5


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    steps = sorted(_time_steps())
    print(
        f"scheduler, {NUM_STREAMS} running: {1e3 * statistics.mean(steps):.2f} ms a step "
        f"(99th percentile {1e3 * steps[len(steps) * 99 // 100]:.2f}; target: under 1)"
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({"vocab_size": VOCAB_SIZE}))
        with _started(run_stoker, folder) as stoker:
            _, chunk = uvloop.run(_stream_all(stoker, -1))
            with _started(run_bare, chunk) as bare:
                rounds = [
                    [uvloop.run(_stream_all(url, seed))[0] for url in (stoker, bare)]
                    for seed in range(NUM_ROUNDS)
                ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"pipeline: {ours:,.0f} chunks/s; bare aiohttp: {theirs:,.0f}; "
        f"ratio {ours / theirs:.2f} (target: at least 0.5)"
    )


def _prompts(seed: int) -> list[list[int]]:
    rng = random.Random(seed)
    return [rng.choices(range(VOCAB_SIZE), k=PROMPT_LENGTH) for _ in range(NUM_STREAMS)]


def _time_steps() -> Iterator[float]:
    """The seconds of each step in which all the streams decode."""
    requests = [
        Generate(id=id, prompt=prompt, max_tokens=OUTPUT_LENGTH, sampling=Sampling())
        for id, prompt in enumerate(_prompts(0))
    ]
    gc.freeze()  # as the server does once it is loaded
    start = time.perf_counter()
    for output in run_to_completion(InstantRunner(LIKE_A_GPU), requests):
        if len(output.tokens) == NUM_STREAMS:
            yield time.perf_counter() - start
        start = time.perf_counter()


async def _stream_all(url: str, seed: int) -> tuple[float, bytes]:
    """Chunks with text a second, and one such chunk."""

    async def stream(prompt: list[int]) -> bytes:
        body = {"prompt": prompt, "max_tokens": OUTPUT_LENGTH, "ignore_eos": True, "stream": True}
        async with session.post("/v1/completions", json=body) as response:
            return await response.read()

    prompts = _prompts(seed)
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        start = time.perf_counter()
        replies = await asyncio.gather(*map(stream, prompts))
        seconds = time.perf_counter() - start
    chunks = [event.data for event in SseReader().feed(b"".join(replies))]
    count = sum(b'<%d>"' % TOKEN in chunk for chunk in chunks)
    if count != NUM_STREAMS * OUTPUT_LENGTH:
        raise RuntimeError(f"{count} chunks came of {NUM_STREAMS * OUTPUT_LENGTH}")
    return count / seconds, b"data: %b\n\n" % chunks[0]


@contextmanager
def _started(server: Callable[[int, Any], None], argument: object) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    process = multiprocessing.get_context("spawn").Process(target=server, args=(port, argument))
    process.start()
    try:
        while not _is_healthy(url):
            if not process.is_alive():
                raise RuntimeError(f"{server.__name__} ended with status {process.exitcode}")
            time.sleep(0.1)
        yield url
    finally:
        process.terminate()
        process.join()


def _is_healthy(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"{url}/health"):
        return True
    return False


if __name__ == "__main__":
    main()

"""Measures the scheduler alone, then the whole pipeline beside a bare aiohttp server."""

import argparse
import gc
import json
import multiprocessing
import socket
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import uvloop

from ....engine.engine import run_to_completion
from ...client.sse import SseReader
from ..gpu.served import stream_all
from ..gpu.workloads import Workload
from . import NUM_STREAMS, OUTPUT_LENGTH, PROMPT_LENGTH, VOCAB_SIZE
from .instant import LIKE_A_GPU, TOKEN, InstantRunner
from .servers import run_bare, run_stoker

NUM_ROUNDS = 5
STREAMS = Workload(
    {"vocab_size": VOCAB_SIZE}, NUM_STREAMS, (PROMPT_LENGTH,) * 2, (OUTPUT_LENGTH,) * 2
)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    steps = sorted(_time_steps())
    print(
        f"scheduler, {NUM_STREAMS} running: {1e3 * statistics.mean(steps):.2f} ms a step "
        f"(99th percentile {1e3 * steps[len(steps) * 99 // 100]:.2f}; target: under 1)"
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(STREAMS.config))
        with _started(run_stoker, folder) as stoker:
            _, chunk = _measure(stoker, NUM_ROUNDS)
            with _started(run_bare, chunk) as bare:
                rounds = [
                    [_measure(url, run)[0] for url in (stoker, bare)] for run in range(NUM_ROUNDS)
                ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"pipeline: {ours:,.0f} chunks/s; bare aiohttp: {theirs:,.0f}; "
        f"ratio {ours / theirs:.2f} (target: at least 0.5)"
    )


def _time_steps() -> Iterator[float]:
    """The seconds of each step in which all the streams decode."""
    requests = STREAMS.requests(0)
    gc.freeze()  # as the server does once it is loaded
    start = time.perf_counter()
    for output in run_to_completion(InstantRunner(LIKE_A_GPU), requests):
        if len(output.tokens) == NUM_STREAMS:
            yield time.perf_counter() - start
        start = time.perf_counter()


def _measure(url: str, run: int) -> tuple[float, bytes]:
    """Chunks with text a second, and one such chunk."""
    seconds, streams = uvloop.run(stream_all(url, STREAMS.requests(run)))
    chunks = [event.data for _, stream in streams for event in SseReader().feed(stream)]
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

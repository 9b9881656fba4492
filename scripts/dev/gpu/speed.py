"""Output tokens a second from the scheduler and the back end, without sockets. Prefill counts."""

import gc
import math
import time
from collections.abc import Iterator
from itertools import count, islice
from statistics import median
from unittest import mock

from msgspec.structs import replace

from ....engine.backends.cuda.attention import sharing
from ....engine.engine import run_to_completion
from ....engine.step import PageUpdate, Runner, StepPlan
from ....ipc.sequences import Generate
from .findings import Finding, rate
from .loading import load_on_gpu
from .scale import scaled
from .shapes import QWEN3_06B, QWEN3_30B_A3B
from .workloads import BATCH, LONG_PROMPT, ONE_STREAM, SAMPLING, SHARED_PREFIX, Workload

FILTERED = replace(SAMPLING, top_k=20, top_p=0.95)


def one_stream() -> Iterator[Finding]:
    runner = load_on_gpu(ONE_STREAM.config)
    yield rate("one stream, engine", three_runs(runner, ONE_STREAM))
    yield rate("one stream, top-k and top-p", [measure(runner, ONE_STREAM.requests(0, FILTERED))])


def batch() -> Iterator[Finding]:
    runner = load_on_gpu(BATCH.config)
    yield rate("batch, engine", three_runs(runner, BATCH))
    yield rate("batch, top-k and top-p", [measure(runner, BATCH.requests(0, FILTERED))])
    yield rate("shared prefix", [measure(runner, SHARED_PREFIX.requests(0))])
    with mock.patch.object(sharing, "MIN_SAVED_TOKENS", math.inf):
        yield rate("shared prefix, no cascade", [measure(runner, SHARED_PREFIX.requests(0))])


def hybrid() -> Iterator[Finding]:
    """The usual requests on a model with gated delta nets, once each."""
    runner = load_on_gpu(LONG_PROMPT.config)
    for name, workload in (
        ("one stream", ONE_STREAM),
        ("batch", BATCH),
        ("shared prefix", SHARED_PREFIX),
    ):
        yield rate(f"Qwen3.5-0.8B, {name}", [measure(runner, workload.requests(0))])
    prompts = LONG_PROMPT.requests(0)
    yield rate("Qwen3.5-0.8B, prefill", [len(prompts[0].prompt) * measure(runner, prompts)])


def long_context() -> Iterator[Finding]:
    """What one long sequence adds to each step of a batch of short ones."""
    rows, short, long = scaled((64, 512, 100_000), (3, 16, 256))
    runner = load_on_gpu(QWEN3_06B, max_seq_len_override=long)
    mixed = [long, *[short] * (rows - 1)]
    yield {"name": "short sequences", "step_ms": _step_ms(runner, [short] * rows)}
    yield {"name": f"with one of {long} tokens", "step_ms": _step_ms(runner, mixed)}
    with mock.patch.object(sharing, "MIN_LONG_TOKENS", math.inf):
        yield {"name": "with it unsplit", "step_ms": _step_ms(runner, mixed)}


def fp8() -> Iterator[Finding]:
    runner = load_on_gpu(BATCH.config, kv_cache_dtype="fp8")
    yield rate("batch, fp8 KV", three_runs(runner, BATCH))


def experts() -> Iterator[Finding]:
    runner = load_on_gpu(QWEN3_30B_A3B)
    yield rate("experts, one stream", three_runs(runner, ONE_STREAM))
    yield rate("experts, 64 requests", [measure(runner, BATCH.requests(0)[:64])])


def _step_ms(runner: Runner, lengths: list[int]) -> float:
    """The device's median time for a decode step. What the pages hold makes no difference."""
    pages = count()
    plan = StepPlan(
        page_updates=[
            PageUpdate(slot, 0, list(islice(pages, -(-length // runner.info.page_size))))
            for slot, length in enumerate(lengths)
        ],
        decode_slots=list(range(len(lengths))),
        decode_positions=[length - 1 for length in lengths],
    )
    seconds = [runner.launch(plan).result().seconds for _ in range(scaled(21, 1))]
    return round(1000 * median(seconds), 2)


def three_runs(runner: Runner, workload: Workload) -> list[float]:
    return [measure(runner, workload.requests(run)) for run in range(3)]


def measure(runner: Runner, requests: list[Generate]) -> float:
    gc.freeze()  # as the server does once it is loaded
    start = time.perf_counter()
    tokens = sum(len(output.tokens) for output in run_to_completion(runner, requests))
    seconds = time.perf_counter() - start
    if tokens != (asked := sum(request.max_tokens for request in requests)):
        raise RuntimeError(f"{tokens} tokens came of {asked}")
    return tokens / seconds

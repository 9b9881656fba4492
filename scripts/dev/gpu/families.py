"""The families with state, windows or other attention: against the reference, cached and cold."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import numpy as np
import torch

from ....engine.loading.checkpoints.random_weights import RandomWeights
from ....engine.loading.formats.matrix import Weight
from ....ipc.sampling import Sampling
from ....ipc.sequences import CacheOptions, Generate
from ....ipc.settings import Placement
from . import family_shapes as shapes
from .compare import errors_against, errors_between, generate
from .findings import Finding, named, within
from .loading import ALONE, load_on_gpu, load_oracle
from .overlap import WaitNotingRunner
from .round_trip import round_trip_errors
from .scale import scaled
from .shapes import Config
from .tolerances import ROUNDED, ROUTED, SENSITIVE, Tolerances, close

SIZES: dict[str, Any] = scaled(
    {"num_tokens": 16384, "max_running_requests": 8, "max_prefill_length": 384}, {}
)
SHARED_LENGTH = scaled(405, 35)  # beyond every window and budget, and within a page


def hybrids() -> Iterator[Finding]:
    yield from check("Qwen3.5", shapes.QWEN35, SENSITIVE)
    yield from check("Qwen3.5-MoE", shapes.QWEN35_MOE, SENSITIVE)
    yield from check("Qwen4-Exp", shapes.QWEN4_EXP, ROUTED)  # its indexer has near ties
    yield from check("Qwen3-Next", shapes.QWEN3_NEXT, SENSITIVE)


def gemmas() -> Iterator[Finding]:
    yield from check("Gemma 4 E2B", shapes.GEMMA4_E2B, SENSITIVE)
    yield from check("Gemma 4 A4B", shapes.GEMMA4_A4B, SENSITIVE)
    yield from check("Gemma 2", shapes.GEMMA2, SENSITIVE)


def others() -> Iterator[Finding]:
    yield from check("gpt-oss", shapes.GPT_OSS)
    yield from check("Phi-3", shapes.PHI3)
    yield from check("GLM-4.5", shapes.GLM4_MOE)
    yield from check("Ministral 3", shapes.MINISTRAL3)
    yield from check("SmolLM3", shapes.SMOLLM3)
    yield from check("Mixtral", shapes.MIXTRAL)


def check(
    name: str, config: Config, limits: Tolerances = ROUNDED, placement: Placement = ALONE
) -> Iterator[Finding]:
    return named(name, _compare(config, limits, placement))


def _compare(config: Config, limits: Tolerances, placement: Placement) -> Iterator[Finding]:
    with lifelike_weights(config):
        runner = WaitNotingRunner(load_on_gpu(config, placement, **SIZES))
        oracle = load_oracle(config, placement, **SIZES)
    yield {"name": "self-check", "ok": not runner.info.slowdown, "backend": runner.info.backend}
    requests = _traffic(config["vocab_size"])
    replies = generate(runner, requests)
    yield close("logprobs", errors_against(oracle, requests, replies), limits)

    last, (cold,) = replies[-1], generate(runner, requests[-1:])
    counts = {"together": last.num_cached, "alone": cold.num_cached}
    step = 1 if runner.info.needs_snapshots else runner.info.page_size  # of what they share
    yield {"name": "cached tokens", "ok": last.num_cached >= SHARED_LENGTH // step * step, **counts}
    yield close("cached against cold", errors_between([last], [cold]), limits)

    error, changed = round_trip_errors(runner, oracle, torch.bfloat16, num_pages=scaled(20, 1))
    yield within("saved KV and state", error, limits.kv)
    yield within("results changed by saving and loading them", changed, 0)
    yield {"name": "waits in a launch", "ok": not runner.waits, "at": sorted(runner.waits)}


def _traffic(vocab_size: int) -> list[Generate]:
    """They arrive together, and share a prefix that ends at a boundary."""
    rng = random.Random(0)
    shared = rng.choices(range(vocab_size), k=SHARED_LENGTH)
    return [
        Generate(
            id=index,
            prompt=shared + rng.choices(range(vocab_size), k=rng.randint(2, scaled(90, 3))),
            max_tokens=scaled(12, 2) + index,
            sampling=Sampling(seed=index, logprobs=5),
            cache=CacheOptions(boundaries=(SHARED_LENGTH,)),
        )
        for index in range(scaled(6, 2))
    ]


def lifelike_weights(config: Config) -> AbstractContextManager[Any]:
    """Plain random weights would forget a state at once, and make Gemma 4's attention a lottery."""
    plain = RandomWeights.tensor

    def tensor(weights: RandomWeights, name: str, *shape: int) -> Weight:
        values = plain(weights, name, *shape)
        if name.endswith("A_log"):
            return np.linspace(-6, 0, values.size, dtype=np.float32).reshape(shape)
        if name.endswith("k_norm.weight") and config["model_type"] == "gemma4_text":
            values = values.astype(np.float32) / values.size**0.5  # it does not scale its scores
        return values

    return mock.patch.object(RandomWeights, "tensor", tensor)

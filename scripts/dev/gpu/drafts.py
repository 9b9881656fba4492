"""Speculation: it must change no reply, and it should save time."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from msgspec.structs import replace

from ....engine.sampling.noise import exponential_noise, sequence_key
from ....engine.step import Runner
from ....ipc.sampling import Sampling
from ....ipc.sequences import Generate
from ....ipc.settings import Placement
from . import family_shapes as shapes
from .compare import errors_against, errors_between, generate
from .families import SIZES, lifelike_weights
from .findings import Finding, named, within
from .loading import ALONE, load_on_gpu, load_oracle
from .overlap import RecordingRunner, WaitNotingRunner
from .scale import scaled
from .shapes import LLAMA_8B, QWEN35_08B, Config
from .speed import measure
from .tolerances import ROUNDED, ROUTED, Tolerances, close

# These draw by noise alone and by penalties alone. So their replies are known beforehand, and no
# rounding of a logit changes them.
BY_NOISE = Sampling(temperature=1e7)
CYCLE = range(5, 17)
BY_PENALTY = Sampling(
    temperature=0,
    logit_bias={token: 2e4 - 100 * token for token in CYCLE},
    frequency_penalty=100 * len(CYCLE),
)
LEAD = list(range(20, 28))  # before a reply, and before its copy in the prompt


def check() -> Iterator[Finding]:
    yield from check_model("Qwen3.5", shapes.QWEN35)
    yield from check_model("gpt-oss", shapes.GPT_OSS)
    yield from check_model("Qwen4-Exp", shapes.QWEN4_EXP, ROUTED)
    yield from check_model("SmolLM3", shapes.SMOLLM3)


def check_model(
    name: str, config: Config, limits: Tolerances = ROUNDED, placement: Placement = ALONE
) -> Iterator[Finding]:
    return named(f"{name} with drafts", _compare(config, limits, placement))


def gain() -> Iterator[Finding]:
    """One stream, whose prompt holds its reply with more or fewer tokens changed."""
    for model, config in (("Llama-8B", LLAMA_8B), ("Qwen3.5-0.8B", QWEN35_08B)):
        runner = load_on_gpu(config, speculation="ngram")
        length = scaled(512, 6)
        for name, period in (("all copied", length + 1), ("4 in 5 copied", 5), ("none copied", 1)):
            requests = [_copying(0, [], length, period, BY_NOISE, runner.info.vocab_size)]
            with without_drafts(runner):
                plain = measure(runner, requests)
            rate = measure(runner, requests)
            yield {
                "name": f"{model}, {name}",
                "tokens_per_second": round(rate, 1),
                "without_drafts": round(plain, 1),
                "gain": round(rate / plain, 2),
            }
        del runner


def _compare(config: Config, limits: Tolerances, placement: Placement) -> Iterator[Finding]:
    with lifelike_weights(config):
        runner = WaitNotingRunner(load_on_gpu(config, placement, speculation="ngram", **SIZES))
        oracle = load_oracle(config, placement, **SIZES)
    yield {"name": "self-check", "ok": not runner.info.slowdown, "backend": runner.info.backend}
    requests = traffic(*scaled((6, 3600, 40), (2, 17, 7)), runner.info.vocab_size)
    recorder = RecordingRunner(runner)
    replies = generate(recorder, requests)
    with without_drafts(runner):
        plain = generate(runner, requests)
    accepted = sum(len(result.accepted) for result in recorder.results)
    drafted = sum(len(draft) for plan in recorder.plans for draft in plan.drafts.values())
    yield {"name": "tokens", "ok": 0 < accepted < drafted, "drafted": drafted, "accepted": accepted}
    changed = sum(a.tokens != b.tokens for a, b in zip(replies, plain, strict=True))
    yield within("replies changed", changed, 0)
    yield close("logprobs", errors_against(oracle, requests, replies), limits)
    yield close("against no drafts", errors_between(replies, plain), limits)
    yield {"name": "waits in a launch", "ok": not runner.waits, "at": sorted(runner.waits)}


def without_drafts(runner: Runner) -> AbstractContextManager[Any]:
    return mock.patch.object(runner, "info", replace(runner.info, speculates=False))


def traffic(count: int, shared_length: int, length: int, vocab_size: int) -> list[Generate]:
    """They share a prefix, and end one after another."""
    shared = random.Random(0).choices(range(vocab_size), k=shared_length)
    requests = []
    for index in range(count):
        sampling = replace(BY_PENALTY if index % 2 else BY_NOISE, seed=index, logprobs=5)
        requests.append(
            _copying(index, shared, length + 3 * index, 5 + index, sampling, vocab_size)
        )
    return requests


def _copying(
    id: int, prefix: list[int], length: int, period: int, sampling: Sampling, vocab_size: int
) -> Generate:
    """Its prompt holds its reply, in which one token of every `period` is changed."""
    start, key = len(prefix) + 2 * len(LEAD) + length, sequence_key(sampling)
    reply = [
        int(exponential_noise(key, start + place, vocab_size).argmin())
        if sampling.temperature
        else CYCLE[place % len(CYCLE)]
        for place in range(length)
    ]
    reply[period - 1 :: period] = [
        (token + 50) % vocab_size for token in reply[period - 1 :: period]
    ]
    return Generate(
        id=id, prompt=prefix + LEAD + reply + LEAD, max_tokens=length, sampling=sampling
    )

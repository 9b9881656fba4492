"""Speculation: it must change no reply, and it should save time."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from msgspec.structs import replace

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
from .shapes import Config
from .speed import measure
from .tolerances import ROUNDED, ROUTED, Tolerances, close
from .workloads import LONG_PROMPT, ONE_STREAM, SAMPLING

# These draw by noise and by penalties, with margins that no rounding of a logit can cross.
SLIPPING = Sampling(temperature=1e4, logit_bias={5: 3e5, 6: 2.85e5}, logprobs=5)
CYCLING = Sampling(
    temperature=0, logit_bias={5: 9e3, 6: 8.9e3, 7: 8.8e3}, frequency_penalty=300, logprobs=5
)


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
    """One stream, whose reply is all copied, mostly copied, or not at all."""
    for model, config in (("Llama-8B", ONE_STREAM.config), ("Qwen3.5-0.8B", LONG_PROMPT.config)):
        runner = load_on_gpu(config, speculation="ngram")
        for name, sampling in (
            ("every draft right", replace(SAMPLING, logit_bias={5: 100})),
            ("a slip in five tokens", replace(SLIPPING, logprobs=None)),
            ("nothing to draft", SAMPLING),
        ):
            (request,) = ONE_STREAM.requests(0, sampling)
            requests = [replace(request, max_tokens=scaled(request.max_tokens, 8))]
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
    requests = traffic(scaled(6, 2), scaled(3600, 35), scaled(40, 7))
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


def traffic(count: int, shared_length: int, max_tokens: int) -> list[Generate]:
    """Replies that go on as their prompts end, with a slip now and then in every other."""
    shared = [10 + index % 300 for index in range(shared_length)]
    return [
        Generate(
            id=index,
            prompt=[*shared, 10 + index, *([5, 6, 7] if index % 2 else [5, 5, 5]) * 4],
            max_tokens=max_tokens + 3 * index,
            sampling=replace(CYCLING if index % 2 else SLIPPING, seed=index),
        )
        for index in range(count)
    ]

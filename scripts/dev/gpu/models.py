"""Whole models against the reference, and with graphs and overlap against without."""

import gc
import os
import random
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ....ipc.sampling import Sampling
from ....ipc.sequences import Generate
from ....ipc.settings import Placement
from .compare import errors_against, errors_between, generate
from .drafts import check_model as check_drafts
from .families import check as check_family
from .family_shapes import QWEN35
from .findings import Finding, named, within
from .loading import ALONE, load_on_gpu, load_oracle
from .masks import draws_changed_by_masks
from .overlap import RecordingRunner, WaitNotingRunner
from .round_trip import round_trip_errors
from .scale import scaled
from .shapes import GEMMA3_1B, LLAMA_8B, MISTRAL_7B, QWEN2_05B, QWEN3_06B, QWEN3_30B_A3B, Config
from .tolerances import COARSE, ROUNDED, ROUTED, SENSITIVE, Tolerances, close

# Sections share the card, and so take no more of it than they need.
SIZES = scaled({"num_tokens": 65536, "max_running_requests": 64, "max_prefill_length": 4096}, {})


def check() -> Iterator[Finding]:
    yield from _check("Qwen3-0.6B", QWEN3_06B | {"num_hidden_layers": 8})
    yield from _check("Llama-8B", LLAMA_8B | {"num_hidden_layers": 4})
    yield from _check(
        "Qwen3-0.6B, fp8", QWEN3_06B | {"num_hidden_layers": 4}, COARSE, kv_cache_dtype="fp8"
    )


def families() -> Iterator[Finding]:
    yield from _check("Qwen2.5-0.5B", QWEN2_05B | {"num_hidden_layers": 4})
    yield from _check("Qwen3-30B-A3B", QWEN3_30B_A3B | {"num_hidden_layers": 2}, ROUTED)
    every = {"num_hidden_layers": 2, "num_experts": 8}  # no choice, and so no near ties
    yield from _check("Qwen3-30B-A3B with 8 experts", QWEN3_30B_A3B | every)


def windows() -> Iterator[Finding]:
    """With windows that the traffic outgrows. Gemma has enough KV heads for frozen plans."""
    mistral = MISTRAL_7B | {"num_hidden_layers": 2, "sliding_window": 700}
    yield from _check("Mistral-7B", mistral)
    gemma = {"num_hidden_layers": 4, "sliding_window_pattern": 2, "query_pre_attn_scalar": 300}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    yield from _check("Gemma-3-1B with more heads", GEMMA3_1B | gemma | heads)


def one_rank() -> Iterator[Finding]:
    """The first of two ranks in a group without the second, which takes only one card.

    It is half a model, but the same half as the oracle's, and its graphs hold NCCL's calls.
    """
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    store = dist.HashStore()
    dist.init_process_group(scaled("cpu:gloo,cuda:nccl", "gloo"), store=store, rank=0, world_size=1)
    config = QWEN3_06B | {"num_hidden_layers": 4}
    yield from _check("half of Qwen3-0.6B", config, ROUNDED, Placement(tp_size=2))
    yield from check_family("half of Qwen3.5", QWEN35, SENSITIVE, Placement(tp_size=2))
    yield from check_drafts("half of Qwen3.5", QWEN35, ROUNDED, Placement(tp_size=2))
    gc.collect()  # NCCL waits for the graphs that hold its calls
    dist.destroy_process_group()


def fallback() -> Iterator[Finding]:
    """The cuda back end does not take this head size."""
    config = QWEN3_06B | {"num_hidden_layers": 4, "head_dim": 72}
    runner = load_on_gpu(config, ALONE, "auto", **SIZES)
    backend, why = runner.info.backend, runner.info.slowdown
    yield {
        "name": "fallback",
        "ok": backend.startswith("reference (cuda") and "72" in why,
        "why": why,
    }
    requests = _traffic(config["vocab_size"])[:6]
    replies = generate(runner, requests)
    errors = errors_against(load_oracle(config, ALONE, **SIZES), requests, replies)
    yield close("fallback: logprobs", errors, ROUNDED)
    prompt = [7] * (runner.info.context_length - 1)
    generate(runner, [Generate(id=0, prompt=prompt, max_tokens=1, sampling=Sampling())])
    yield {"name": "fallback: a prompt that fills the context", "tokens": len(prompt)}


def _check(
    shape: str,
    config: Config,
    limits: Tolerances = ROUNDED,
    placement: Placement = ALONE,
    **options: Any,
) -> Iterator[Finding]:
    name = f"{shape}, {config['num_hidden_layers']} layers"
    return named(name, _compare(config, limits, placement, options | SIZES))


def _compare(
    config: Config, limits: Tolerances, placement: Placement, options: dict[str, Any]
) -> Iterator[Finding]:
    runner = WaitNotingRunner(load_on_gpu(config, placement, **options))
    yield {"name": "self-check", "ok": not runner.info.slowdown, "backend": runner.info.backend}
    oracle = load_oracle(config, placement, **SIZES)
    requests, recorder = _traffic(config["vocab_size"]), RecordingRunner(runner)
    replies = generate(recorder, requests)
    yield close("logprobs", errors_against(oracle, requests, replies), limits)
    yield within("steps changed by overlap", recorder.steps_that_differ_alone(), 0)

    sampling = Sampling(logprobs=config["vocab_size"])
    whole = [Generate(id=0, prompt=[5, 6, 7], max_tokens=2, sampling=sampling)]
    yield close("all logits", errors_against(oracle, whole, generate(runner, whole)), limits)

    error, changed = round_trip_errors(runner, oracle, torch.bfloat16, num_pages=scaled(40, 1))
    yield within("saved KV", error, limits.kv)
    yield within("results changed by saving and loading KV", changed, 0)
    yield within("draws changed by masks", draws_changed_by_masks(runner), 0)
    yield {"name": "waits in a launch", "ok": not runner.waits, "at": sorted(runner.waits)}

    del runner, recorder, oracle  # other sections are using the card too
    eager = generate(load_on_gpu(config, placement, cuda_graph_max_bs=0, **options), requests)
    yield close("graphs against none", errors_between(replies, eager), limits)


def _traffic(vocab_size: int) -> list[Generate]:
    """Two long shared prefixes and some loners, which thin out through every size of graph."""
    rng, lengths = random.Random(0), scaled((1500, 1100, 0), (37, 0, 0))
    longest_own = scaled(90, 5)
    prefixes = [rng.choices(range(vocab_size), k=length) for length in lengths]
    return [
        Generate(
            id=index,
            prompt=prefixes[index % 3]
            + rng.choices(range(vocab_size), k=rng.randint(1, longest_own)),
            max_tokens=scaled(4, 2) + index,
            sampling=Sampling(seed=index, logprobs=5, prompt_logprobs=5 if index == 2 else None),
        )
        for index in range(scaled(50, 4))
    ]

"""Whole models against the reference, and with graphs and overlap against without."""

import gc
import os
import random
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ...engine.step import PendingStep, Runner, StepPlan
from ...ipc.sampling import Sampling
from ...ipc.sequences import Generate
from ...ipc.settings import Placement
from .compare import Recorder, error_against, error_between, generate
from .findings import Finding, within
from .loading import ALONE, load_cuda, load_oracle
from .masks import draws_changed_by_masks
from .round_trip import round_trip_errors
from .shapes import GEMMA3_1B, LLAMA_8B, MISTRAL_7B, QWEN2_05B, QWEN3_06B, QWEN3_30B_A3B, Config

# On the worst of many thousand logprobs. Those of unrelated texts differ by about 1 on average.
LIMIT = 0.25
KV_LIMIT = 0.03  # relative
COARSE = 3  # times those limits: fp8 has 3 bits, and a near tie may choose another expert
SIZES = {"num_tokens": 65536, "max_running_requests": 64}


def check() -> Iterator[Finding]:
    yield from _check("Qwen3-0.6B", QWEN3_06B | {"num_hidden_layers": 8}, ALONE)
    yield from _check("Llama-8B", LLAMA_8B | {"num_hidden_layers": 4}, ALONE)
    yield from _check(
        "Qwen3-0.6B, fp8", QWEN3_06B | {"num_hidden_layers": 4}, ALONE, kv_cache_dtype="fp8"
    )


def families() -> Iterator[Finding]:
    yield from _check("Qwen2.5-0.5B", QWEN2_05B | {"num_hidden_layers": 4}, ALONE)
    yield from _check("Qwen3-30B-A3B", QWEN3_30B_A3B | {"num_hidden_layers": 2}, ALONE)


def windows() -> Iterator[Finding]:
    """With windows that the traffic outgrows. Gemma has enough KV heads for frozen plans."""
    mistral = MISTRAL_7B | {"num_hidden_layers": 2, "sliding_window": 700}
    yield from _check("Mistral-7B", mistral, ALONE)
    gemma = {"num_hidden_layers": 4, "sliding_window_pattern": 2, "query_pre_attn_scalar": 300}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    yield from _check("Gemma-3-1B with more heads", GEMMA3_1B | gemma | heads, ALONE)


def one_rank() -> Iterator[Finding]:
    """The first of two ranks in a group without the second, which takes only one card.

    It is half a model, but the same half as the oracle's, and its graphs hold NCCL's calls.
    """
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    store = dist.HashStore()
    dist.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=0, world_size=1)
    config = QWEN3_06B | {"num_hidden_layers": 4}
    yield from _check("half of Qwen3-0.6B", config, Placement(tp_size=2))
    gc.collect()  # NCCL waits for the graphs that hold its calls
    dist.destroy_process_group()


def _check(shape: str, config: Config, placement: Placement, **options: Any) -> Iterator[Finding]:
    slack = COARSE if options or "num_experts" in config else 1
    limit, options = LIMIT * slack, options | SIZES
    name = f"{shape}, {config['num_hidden_layers']} layers"
    runner, oracle = (
        load_cuda(config, placement, **options),
        load_oracle(config, placement, **SIZES),
    )
    requests = _traffic(config["vocab_size"])
    recorder = Recorder(_NeverWaits(runner))
    replies = generate(recorder, requests)
    yield within(f"{name}: logprobs", error_against(oracle, requests, replies), limit)
    yield within(f"{name}: steps changed by overlap", recorder.steps_that_differ_alone(), 0)

    sampling = Sampling(logprobs=config["vocab_size"])
    whole = [Generate(id=0, prompt=[5, 6, 7], max_tokens=2, sampling=sampling)]
    yield within(
        f"{name}: all logits", error_against(oracle, whole, generate(runner, whole)), limit
    )

    error, changed = round_trip_errors(_NeverWaits(runner), oracle, torch.bfloat16, num_pages=40)
    yield within(f"{name}: saved KV", error, KV_LIMIT * slack)
    yield within(f"{name}: results changed by saving and loading KV", changed, 0)

    yield within(f"{name}: draws changed by masks", draws_changed_by_masks(runner), 0)

    eager = generate(load_cuda(config, placement, cuda_graph_max_bs=0, **options), requests)
    yield within(f"{name}: graphs against none", error_between(replies, eager), limit)


def _traffic(vocab_size: int) -> list[Generate]:
    """Two long shared prefixes and some loners, which thin out through every size of graph."""
    rng = random.Random(0)
    prefixes = [rng.choices(range(vocab_size), k=length) for length in (1500, 1100, 0)]
    return [
        Generate(
            id=index,
            prompt=prefixes[index % 3] + rng.choices(range(vocab_size), k=rng.randint(1, 90)),
            max_tokens=4 + index,
            sampling=Sampling(seed=index, logprobs=5, prompt_logprobs=5 if index == 2 else None),
        )
        for index in range(50)
    ]


class _NeverWaits:
    """Makes any wait for the device within a launch an error."""

    def __init__(self, runner: Runner) -> None:
        self.info, self._runner = runner.info, runner

    def launch(self, plan: StepPlan) -> PendingStep:
        torch.cuda.set_sync_debug_mode("error")
        try:
            return self._runner.launch(plan)
        finally:
            torch.cuda.set_sync_debug_mode("default")

"""Whole models against the reference, and with graphs and overlap against without."""

import random
from collections.abc import Iterator

import torch

from ...engine.step import PendingStep, Runner, StepPlan
from ...ipc.sampling import Sampling
from ...ipc.sequences import Generate
from .compare import Recorder, error_against, error_between, generate
from .findings import Finding, within
from .loading import load_cuda, load_oracle
from .shapes import LLAMA_8B, QWEN3_06B, Config

# On the worst of many thousand logprobs. Those of unrelated texts differ by about 1 on average.
LIMIT = 0.25
SIZES = {"num_tokens": 65536, "max_running_requests": 64}


def check() -> Iterator[Finding]:
    yield from _check("Qwen3-0.6B", QWEN3_06B | {"num_hidden_layers": 8})
    yield from _check("Llama-8B", LLAMA_8B | {"num_hidden_layers": 4})


def _check(shape: str, config: Config) -> Iterator[Finding]:
    name = f"{shape}, {config['num_hidden_layers']} layers"
    runner, oracle = load_cuda(config, **SIZES), load_oracle(config, **SIZES)
    requests = _traffic(config["vocab_size"])
    recorder = Recorder(_NeverWaits(runner))
    replies = generate(recorder, requests)
    yield within(f"{name}: logprobs", error_against(oracle, requests, replies), LIMIT)
    yield within(f"{name}: steps changed by overlap", recorder.steps_that_differ_alone(), 0)

    sampling = Sampling(logprobs=config["vocab_size"])
    whole = [Generate(id=0, prompt=[5, 6, 7], max_tokens=2, sampling=sampling)]
    yield within(
        f"{name}: all logits", error_against(oracle, whole, generate(runner, whole)), LIMIT
    )

    eager = generate(load_cuda(config, cuda_graph_max_bs=0, **SIZES), requests)
    yield within(f"{name}: graphs against none", error_between(replies, eager), LIMIT)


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

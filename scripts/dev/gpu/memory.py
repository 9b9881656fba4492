"""The memory plan against what the card really gives out."""

import random
from collections.abc import Iterator

import torch

from ....engine.backends.load import load_runner, plan_memory
from ....ipc.sampling import Sampling
from ....ipc.sequences import Generate
from .compare import generate
from .findings import Finding, within
from .loading import ALONE, settings_for
from .round_trip import results_changed_by_a_trip
from .scale import scaled
from .shapes import QWEN3_32B

MOST_STRANDED_MB = 500


def check() -> Iterator[Finding]:
    config = QWEN3_32B | {"num_hidden_layers": 8}
    with settings_for(config, backend="cuda") as settings:
        _, plan = plan_memory(settings, ALONE, None)
        runner = load_runner(settings, ALONE, lambda *_: None)
    assert runner.info.memory is not None
    yield {"name": "at start-up", "memory": str(runner.info.memory)}
    yield within("MB beyond the plan", (runner.info.memory.work_bytes - plan.work_bytes) / 1e6, 0)
    stranded = (torch.cuda.memory_reserved() - torch.cuda.memory_allocated()) / 1e6
    yield within(
        "MB that torch holds unused", stranded, MOST_STRANDED_MB + plan.work_bytes // 10**6
    )

    changed = results_changed_by_a_trip(runner, scaled(40, 1))
    yield within("results changed by moving KV to the far end of the pool", changed, 0)

    # With fixed segments, each new size of step would leave blocks behind that the next cannot use.
    rng, longest = random.Random(0), runner.info.max_prefill_length
    for length in sorted(rng.sample(range(longest // 4, longest), scaled(20, 2))):
        prompt = rng.choices(range(config["vocab_size"]), k=length)
        generate(runner, [Generate(id=0, prompt=prompt, max_tokens=1, sampling=Sampling())])
    retries = torch.cuda.memory_stats()["num_alloc_retries"]
    free = {"free_mb": torch.cuda.mem_get_info()[0] // 10**6}
    yield within("allocations that failed at first, in steps of rising size", retries, 0) | free

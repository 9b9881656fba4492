"""`transformers`' generate on the same card, with its default attention and cache."""

import time
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch

from ....ipc.sequences import Generate
from .findings import Finding, rate
from .scale import DEVICE
from .shapes import Config, at_scale
from .workloads import BATCH, ONE_STREAM

# It pads a batch to the longest prompt and output, and all 256 would take minutes and 60 GB.
MAX_REQUESTS = 64


def check() -> Iterator[Finding]:
    if not find_spec("transformers"):
        yield {"name": "transformers", "skipped": "it is not installed"}
        return
    for name, workload in (("one stream", ONE_STREAM), ("batch", BATCH)):
        requests = workload.requests(0)[:MAX_REQUESTS]
        finding = rate(f"{name}, transformers", [measure(workload.config, requests, DEVICE)])
        yield finding | {"requests": len(requests)}


def measure(config: Config, requests: list[Generate], device: str) -> float:
    """Counts the tokens that were asked for, not the padding."""
    import transformers

    auto: Any = transformers.AutoModelForCausalLM
    with torch.device(device):
        model = auto.from_config(
            transformers.AutoConfig.for_model(**at_scale(config)), dtype=torch.bfloat16
        )
    width = max(len(request.prompt) for request in requests)
    padded = [[-1] * (width - len(request.prompt)) + request.prompt for request in requests]
    prompts = torch.tensor(padded, device=device)

    def generate(length: int) -> float:
        start = time.perf_counter()
        model.eval().generate(
            prompts.clamp(min=0),
            attention_mask=prompts >= 0,
            do_sample=True,
            temperature=requests[0].sampling.temperature,
            top_k=0,
            min_new_tokens=length,
            max_new_tokens=length,
            pad_token_id=0,
        ).cpu()
        return time.perf_counter() - start

    generate(4)
    lengths = [request.max_tokens for request in requests]
    return sum(lengths) / generate(max(lengths))

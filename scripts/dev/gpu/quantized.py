"""Quantised weights: each kind's kernels, whole models, and the speed of 4 bits against 16."""

import gc
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch

from ....engine.backends.cuda.forms import KINDS
from ....engine.backends.load import load_runner
from ....engine.models.common.specs import ExpertsSpec
from ....engine.step import Runner
from ....ipc.settings import EngineSettings
from .families import check
from .findings import Finding, rate, within
from .gguf_shape import write_q4_k_m
from .loading import ALONE, load_on_gpu
from .operations import LIMIT
from .scale import DEVICE, SETTINGS, scaled
from .shapes import LLAMA_8B, QWEN3_06B, QWEN3_30B_A3B, at_scale
from .speed import measure
from .workloads import ONE_STREAM

AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
NVFP4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}

PROMPT, BATCH = scaled((8192, 16), (24, 2))
# With the least share of the rate in bfloat16 that 4 bits should reach on an H100.
WORKLOADS = {
    "one stream": (ONE_STREAM, 1.8),
    f"{BATCH} streams": (replace(ONE_STREAM, num_requests=BATCH), None),
    "prefill": (replace(ONE_STREAM, prompt_lengths=(PROMPT, PROMPT), output_lengths=(1, 1)), 0.8),
}
RUNS = scaled(3, 1)


def large_blocks() -> Iterator[Finding]:
    return _kernels([name for name, kind in KINDS.items() if kind.weights == 256])


def small_blocks() -> Iterator[Finding]:
    return _kernels([name for name, kind in KINDS.items() if kind.weights < 256])


def models() -> Iterator[Finding]:
    layers = {"num_hidden_layers": scaled(2, 1)}
    yield from check("Qwen3-0.6B, AWQ", QWEN3_06B | layers | AWQ)
    yield from check("Qwen3-0.6B, FP8", QWEN3_06B | layers | FP8)
    every = {"num_experts": scaled(8, 2), "num_experts_per_tok": scaled(8, 2)}  # no near ties
    yield from check("Qwen3-30B-A3B, NVFP4", QWEN3_30B_A3B | layers | every | NVFP4)


def speed() -> Iterator[Finding]:
    """Of the Llama-3.1-8B shape. As it is published, AWQ leaves the head in bfloat16."""
    plain = _rates(load_on_gpu(LLAMA_8B))
    for name, runs in plain.items():
        yield rate(f"bfloat16, {name}", runs)
    for form, load in (("Q4_K_M", _load_q4_k_m), ("AWQ", lambda: load_on_gpu(LLAMA_8B | AWQ))):
        gc.unfreeze()  # so that the last model's memory can be freed
        gc.collect()
        torch.cuda.empty_cache()
        for name, runs in _rates(load()).items():
            ratio, target = round(median(runs) / median(plain[name]), 2), WORKLOADS[name][1]
            aim = {"target_on_h100": target} if target else {}
            yield rate(f"{form}, {name}", runs) | {"times_bfloat16": ratio, **aim}


def _kernels(kinds: list[str]) -> Iterator[Finding]:
    from ....engine.backends.cuda.startup.checks.packed import NoisyBlocks, packed_error
    from ....engine.backends.cuda.startup.checks.tokenwise import experts_error

    device, dtype = torch.device(DEVICE), torch.bfloat16
    spec = ExpertsSpec(scaled(768, 256), count=scaled(4, 2), top_k=2, normalize=True)
    for kind in kinds:
        error = packed_error(kind, dtype, device, *scaled((1000, 14336), (120, 512)))
        yield within(f"{kind}, linear layers and embeddings", error, LIMIT)
        for rows in (1, scaled(300, 32)):
            hidden, make = scaled(2048, 256), NoisyBlocks(kind)
            error = experts_error(spec, hidden, rows, dtype, device, make=make)
            yield within(f"{kind}, experts, {rows} rows", error, LIMIT)


def _load_q4_k_m() -> Runner:
    whole_blocks = scaled({}, {"hidden_size": 256, "intermediate_size": 256})
    with tempfile.TemporaryDirectory() as folder:
        config = at_scale(LLAMA_8B) | whole_blocks
        path = write_q4_k_m(Path(folder, "model.gguf"), config, is_filled=True)
        settings = EngineSettings(model_path=str(path), backend="cuda", **SETTINGS)
        return load_runner(settings, ALONE, lambda *_: None)


def _rates(runner: Runner) -> dict[str, list[float]]:
    """Output tokens a second, or in prefill the prompt's."""
    return {
        name: [
            measure(runner, workload.requests(run)) * (PROMPT if name == "prefill" else 1)
            for run in range(RUNS)
        ]
        for name, (workload, _) in WORKLOADS.items()
    }

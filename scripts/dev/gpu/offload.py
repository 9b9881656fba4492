"""Weights in host memory: they must change no result. Also the set-ups that need them."""

import asyncio
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import torch

from ....engine.backends.cuda.startup.checks.expert_cache import expert_cache_error
from ....engine.scheduler.budget import MIN_CHUNK_TOKENS
from ....engine.step import StepPlan
from ....ipc.sampling import Sampling
from ....ipc.sequences import Generate
from ..soak.cases import CHAT
from .compare import generate
from .findings import Finding, rate, within
from .gguf_shape import write_q4_k_m
from .loading import load_on_gpu
from .overlap import WaitNotingRunner
from .scale import DEVICE, scaled
from .served import serving
from .setups import A_FLAGS, B_FLAGS, LLAMA_70B, SMALL_A, SMALL_B, SYSTEM_PROMPT_TOKENS
from .shapes import QWEN3_30B_A3B, Config, at_scale
from .speed import three_runs
from .workloads import ONE_STREAM

FOUR_BITS = {"quantization_config": {"quant_method": "awq"}}
TARGETS = {"H100": 40}
REPLY_TOKENS = scaled(128, 2)
# The interpreter's time goes by the number of graphs, and its steps are slow.
FEW_GRAPHS = scaled(
    [], ["--max-running-requests=1", "--max-prefill-length=64", "--stall-timeout=0"]
)


def check() -> Iterator[Finding]:
    for experts, size in scaled([(128, 3), (512, 600), (512, 20_000)], [(6, 3)]):
        error = expert_cache_error(torch.device(DEVICE), experts, size, scaled(40, 4))
        yield within(f"a cache of {size} against the plain policy", error, 0)

    # So few tokens are never cut by the clock, and every run has the same batches.
    sizes: dict[str, Any] = {"num_tokens": 2048, "max_running_requests": scaled(8, 2)}
    sizes["max_prefill_length"] = MIN_CHUNK_TOKENS
    requests = [
        Generate(
            id=n,
            prompt=list(range(9 * n, 9 * n + MIN_CHUNK_TOKENS)),
            max_tokens=scaled(32, 3),
            sampling=Sampling(seed=n, logprobs=3),
        )
        for n in range(sizes["max_running_requests"])
    ]
    config = QWEN3_30B_A3B | FOUR_BITS | {"num_hidden_layers": 4}
    resident = generate(load_on_gpu(config, **sizes), requests)
    placements: dict[str, dict[str, Any]] = {
        "a cache of 3 experts": {"moe_strategy": "offload", "moe_cache_size": 3},
        "a cache of all experts": {"moe_strategy": "offload"},
        "-ngl 1": {"n_gpu_layers": 1},
    }
    for name, settings in placements.items():
        runner = WaitNotingRunner(load_on_gpu(config, **sizes | settings))
        is_same = generate(runner, requests) == resident
        counts = runner.launch(StepPlan()).result().experts
        ok = is_same and bool(counts and counts.misses) and not runner.info.slowdown
        yield {"name": name, "ok": ok, "same_replies": is_same, "counts": str(counts)}
        yield {"name": f"{name}: waits", "ok": not runner.waits, "at": sorted(runner.waits)}
        del runner


def small_a() -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        model = write_q4_k_m(Path(folder, "a.gguf"), SMALL_A, is_filled=True)
        flags = [*_with_system_prompt(model), *A_FLAGS, *FEW_GRAPHS]
        yield from asyncio.run(_chat("A in small", flags, "for 8 layers"))


def small_b() -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SMALL_B))
        flags = ["--model", folder, "--dummy-weight", *B_FLAGS]
        yield from asyncio.run(_chat("B in small", flags, "experts; the cache holds"))


def whole_a() -> Iterator[Finding]:
    """Its weights are zeros, which take as long to read as any."""
    config = scaled(LLAMA_70B, SMALL_A | {"num_hidden_layers": 2})
    with tempfile.TemporaryDirectory() as folder:
        model = write_q4_k_m(Path(folder, "a.gguf"), config, is_filled=False)
        flags = [*_with_system_prompt(model), *FEW_GRAPHS]
        yield from asyncio.run(_chat("A", flags, "", TARGETS))


def experts() -> Iterator[Finding]:
    config: Config = QWEN3_30B_A3B | FOUR_BITS
    quarter = at_scale(config)["num_hidden_layers"] * at_scale(config)["num_experts"] // 4
    runner = load_on_gpu(config, moe_strategy="offload", moe_cache_size=quarter)
    name = "4 bits, a quarter of the experts on the card"
    speed = rate(name, three_runs(runner, ONE_STREAM), TARGETS)
    yield speed | {"counts": str(runner.launch(StepPlan()).result().experts)}


def _with_system_prompt(model: Path) -> list[str]:
    """Each letter is a token."""
    prompt = model.with_name("system.txt")
    prompt.write_text("a" * scaled(SYSTEM_PROMPT_TOKENS, 8))
    return ["--model", str(model), "--system-prompt-file", str(prompt)]


async def _chat(
    name: str, flags: list[str], on_host: str, targets: dict[str, int] | None = None
) -> list[Finding]:
    body = {
        "messages": [{"role": "user", "content": "Hello"}],
        "max_tokens": REPLY_TOKENS,
        "ignore_eos": True,
    }
    async with (
        serving(flags) as (url, start_up),
        aiohttp.ClientSession(url, raise_for_status=True) as session,
    ):
        timings = (await (await session.post(CHAT, json=body)).json())["timings"]
        cache = (await (await session.get("/v1/stats")).json())["expert_cache"]
    is_placed = on_host in start_up.get("offload", "")
    is_counted = bool(cache["moved_bytes_total"]) == bool(cache["host_experts"])
    is_cached = bool(timings["cache_n"]) == ("--system-prompt-file" in flags)
    is_whole = timings["predicted_n"] == REPLY_TOKENS
    return [
        start_up | {"name": f"{name}, start-up", "ok": start_up["ok"] and is_placed},
        {"name": f"{name}, reply", "ok": is_whole and is_cached and is_counted, **cache},
        rate(f"{name}, decode", [timings["predicted_per_second"]], targets),
    ]

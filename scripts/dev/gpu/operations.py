"""Each operation of the cuda back end against the reference."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ....engine.backends.cuda.dtypes import FP8, Dtypes
from ....engine.backends.cuda.heads import Heads
from ....engine.backends.cuda.startup.checks.noise import Noise
from ....engine.backends.cuda.startup.modules import build_modules
from ....engine.backends.cuda.startup.toolchain import prepare_toolchain
from ....engine.backends.reference.attention import rms_norm
from ....engine.backends.reference.mlp import gated
from ....engine.backends.reference.sampler import ReferenceSampler
from ....engine.cache.spec import CacheSpec
from ....engine.models.common.rope import Rope
from ....engine.models.common.specs import (
    AttentionSpec,
    DeltaSpec,
    ExpertsSpec,
    Gate,
    IndexerSpec,
    NormSpec,
)
from ....engine.sampling.state import SamplingState
from ....engine.step import NO_TOKEN, Admission, Chunk, StepPlan
from ....ipc.sampling import Sampling
from .findings import Finding, within
from .overlap import noting_waits
from .scale import DEVICE, IS_REHEARSAL, scaled

LIMIT = 0.01  # relative; one rounding to bfloat16 is 0.002

GATES: tuple[Gate, ...] = ("silu", "gelu_tanh", "clamped_swiglu")
WIDE, NARROW = Dtypes(torch.bfloat16, torch.bfloat16), Dtypes(torch.bfloat16, FP8)
ATTENTIONS = [  # (query heads, cache, types). These need no module that the models do not.
    (32, CacheSpec(8, 128), WIDE),
    (32, CacheSpec(8, 128, 3), WIDE),
    (14, CacheSpec(2, 64), WIDE),
    (8, CacheSpec(4, 256), WIDE),
    (8, CacheSpec(4, 256, 3), WIDE),
    (16, CacheSpec(8, 128), NARROW),
    (16, CacheSpec(8, 96), NARROW),
    (14, CacheSpec(2, 128), WIDE),
    (5, CacheSpec(1, 128), WIDE),
    (96, CacheSpec(8, 128), WIDE),
]
DELTA = DeltaSpec(
    layer=0, num_key_heads=scaled(16, 1), group=3, key_dim=128, value_dim=128, taps=4, eps=1e-6
)

SAMPLINGS: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"temperature": 1.7},
    {"top_k": 1},
    {"top_k": 300, "temperature": 2},
    {"top_p": 0.3},
    {"top_p": 1e-9},
    {"min_p": 0.2, "temperature": 1.5},
    {"top_k": 20, "top_p": 0.6, "min_p": 0.02, "temperature": 0.7},
    {"repetition_penalty": 3.0},
    {"repetition_penalty": 1e-300, "temperature": 0, "logit_bias": {1: -1}},
    {"presence_penalty": 1.5, "frequency_penalty": 2.0, "top_k": 5},
    {"logit_bias": {0: -100, 1: -100, 77: 9.5}},
    {"min_tokens": 4, "stop_token_ids": frozenset(range(8)), "temperature": 0},
]


def check() -> Iterator[Finding]:
    device, dtype, start = torch.device(DEVICE), torch.bfloat16, time.perf_counter()
    prepare_toolchain(torch.cuda.get_device_capability(device))
    kinds = [(Heads(count, cache), dtypes) for count, cache, dtypes in ATTENTIONS]
    build_modules(kinds, GATES, lambda *_: None)
    yield {"name": "FlashInfer modules", "seconds": round(time.perf_counter() - start, 1)}

    hidden, mlp = scaled((4096, 14336), (72, 40))
    for rows in (1, 37):
        for name, error in layer_errors(device, dtype, rows, hidden, mlp).items():
            yield within(f"{name}, {rows} rows", error, LIMIT)
    yield from _experts(device, dtype)
    yield from _mixers(device, dtype)
    vocab_size, steps = scaled((151936, 20), (700, 1))
    wrong = wrong_draws(device, vocab_size, steps)
    yield within(f"sampling, tokens of {steps * len(SAMPLINGS)} that differ", len(wrong), 0)
    waits: set[str] = set()
    with noting_waits(waits):
        torch.ones(1, device=device).item()
    if not IS_REHEARSAL:  # which has no device to wait for
        yield {"name": "a planted wait for the device is noticed", "ok": bool(waits)}


def _experts(device: torch.device, dtype: torch.dtype) -> Iterator[Finding]:
    from ....engine.backends.cuda.startup.checks.tokenwise import experts_error

    plain = ExpertsSpec(scaled(768, 40), count=scaled(60, 10), top_k=8, normalize=True)
    many = replace(plain, width=scaled(128, 16), count=512, top_k=10)
    for name, spec, rows, steered in (
        ("plain", plain, 1, False),
        ("not normalised", replace(plain, width=scaled(200, 24), normalize=False), 37, False),
        ("plain", plain, scaled(1500, 50), False),
        ("clamped, with biases", replace(plain, gate="clamped_swiglu", has_bias=True), 37, False),
        ("steered sigmoids", replace(plain, gate="gelu_tanh", scoring="sigmoid"), 37, True),
        ("10 of 512", many, scaled(37, 1), False),
    ):
        error = experts_error(spec, scaled(2048, 72), rows, dtype, device, steered=steered)
        yield within(f"experts, {name}, {rows} rows", error, LIMIT)


def _mixers(device: torch.device, dtype: torch.dtype) -> Iterator[Finding]:
    from ....engine.backends.cuda.startup.checks.attention import attention_error
    from ....engine.backends.cuda.startup.checks.model import TOLERANCE
    from ....engine.backends.cuda.startup.checks.recurrent import delta_error
    from ....engine.backends.cuda.startup.checks.sparse import sparse_error

    rope = Rope(rope_type="default", rope_theta=1e4)
    for count, cache, dtypes in ATTENTIONS:
        norm = NormSpec(1e-6) if count % 3 == 2 else None
        spec = AttentionSpec(
            layer=0, num_heads=count, cache=cache, rope=rope, scale=1, qk_norm=norm
        )
        kind = f"{count}/{cache.num_kv_heads} heads of {cache.head_dim}"
        name = f"attention, {kind}, {dtypes.kv}, window {cache.window}"
        yield within(name, attention_error(spec, dtypes, device), TOLERANCE)
    index = IndexerSpec(
        num_heads=4, head_dim=128, group=4, top_k=scaled(512, 8), norm=NormSpec(1e-6)
    )
    rope, cache = (
        Rope(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25),
        CacheSpec(2, 256),
    )
    spec = AttentionSpec(layer=0, num_heads=24, cache=cache, rope=rope, scale=1, indexer=index)
    yield within("sparse attention", sparse_error(spec, WIDE, device), TOLERANCE)
    length = scaled(2000, 70)
    steps = [StepPlan(chunks=[Chunk(0, 0, [0] * length, True)])]
    steps.append(StepPlan(decode_slots=[0], decode_positions=[length]))
    error = delta_error(DELTA, dtype, device, steps)
    yield within(f"gated delta net, {length} tokens and a decode", error, TOLERANCE)


def layer_errors(
    device: torch.device, dtype: torch.dtype, rows: int, hidden: int, mlp: int
) -> dict[str, float]:
    from ....engine.backends.cuda.layers import CudaLayers

    noise = Noise(dtype, device)
    layers = CudaLayers(device, dtype, rows)
    x, residual, wide = noise(rows, hidden), noise(rows, hidden), noise(rows, mlp)
    weight, bias = noise(hidden), noise(mlp)
    gate, up = noise(2, mlp, hidden, scale=hidden**-0.5)
    gains, biases, gates, ups = (tensor.cpu().numpy() for tensor in (weight, bias, gate, up))
    norm, unembed = layers.norm(gains, 1e-5), layers.embedding_and_head(gates, ups, 0, 1.0)[1]
    normed, total = norm(x.to(dtype), residual.to(dtype))
    offset_norm = layers.norm(1 + gains / 64, 1e-5)  # as Gemma's are
    offset_normed = offset_norm(x.to(dtype), residual.to(dtype))[0]
    pairs = {
        "offset norm": (offset_norm(x.to(dtype), None)[0], rms_norm(x, 1 + weight / 64, 1e-5)),
        "offset norm of a sum": (offset_normed, rms_norm(x + residual, 1 + weight / 64, 1e-5)),
        "norm": (norm(x.to(dtype), None)[0], rms_norm(x, weight, 1e-5)),
        "norm of a sum": (normed, rms_norm(x + residual, weight, 1e-5)),
        "residual": (total, x + residual),
        "linear": (layers.linear([ups.T], None)(wide.to(dtype)), wide @ up),
        "linear with bias": (layers.linear([ups], biases)(x.to(dtype)), x @ up.T + bias),
        "logits": (unembed(x.to(dtype)), x @ up.T),
    }
    for name in GATES:
        actual = layers.gated_linear(gates, ups, name)(x.to(dtype))
        pairs[f"{name} gate"] = actual, gated(x @ gate.T, x @ up.T, name)
    return {name: float((a - b).norm() / b.norm()) for name, (a, b) in pairs.items()}


def wrong_draws(device: torch.device, vocab_size: int, steps: int) -> list[Sampling]:
    """Draws with each of `SAMPLINGS` beside the reference. Returns those that disagreed."""
    from ....engine.backends.cuda.sampler import DeviceSampler

    count = len(SAMPLINGS)
    admissions = [
        Admission(slot, Sampling(seed=2**64 - 1 - slot, choice=slot % 2, **options), [0, 2, 2], 1)
        for slot, options in enumerate(SAMPLINGS)
    ]
    sampler = DeviceSampler(count, vocab_size, device)
    sampler.admit(admissions)
    states = [SamplingState(admission) for admission in admissions]
    slots = torch.arange(count, dtype=torch.int32, device=device)
    drawn, generator, wrong = torch.empty_like(slots), torch.Generator().manual_seed(0), []
    for position in range(3, 3 + steps):
        logits = torch.randn(count, vocab_size, generator=generator) * 2
        logits[:, :6] += logits.max() - 1  # favourites, so that penalties change the outcome
        logits = logits.bfloat16()  # which brings ties
        sampler.draw(logits.to(device), slots, torch.full_like(slots, position), drawn)
        rows = logits.float().numpy()
        for row, state in zip(rows, states, strict=True):
            state.adjust(row)
        expected = ReferenceSampler().draw(rows, states, [position] * count)
        for state, token, wanted in zip(states, drawn.tolist(), expected, strict=True):
            if token != wanted or token == NO_TOKEN:
                wrong.append(state.sampling)
            state.append(max(token, 0))
    return wrong

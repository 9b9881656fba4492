"""Each operation of the cuda back end against the reference."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ....engine.backends.common.tensors import ACTIVATIONS
from ....engine.backends.cuda.attention.heads import FP8, Heads
from ....engine.backends.cuda.startup.modules import build_modules
from ....engine.backends.cuda.startup.toolchain import prepare_toolchain
from ....engine.backends.reference.attention import rms_norm
from ....engine.backends.reference.sampler import ReferenceSampler
from ....engine.loading.layers import ExpertsShard
from ....engine.models.common.specs import ExpertsSpec, Gate
from ....engine.sampling.state import SamplingState
from ....engine.step import NO_TOKEN, Admission
from ....ipc.sampling import Sampling
from .findings import Finding, within
from .overlap import noting_waits
from .scale import DEVICE, IS_REHEARSAL, scaled

LIMIT = 0.01  # relative; one rounding to bfloat16 is 0.002

GATES: tuple[Gate, ...] = ("silu", "gelu_tanh")
MODULES = [  # one of each kind that the shapes need
    Heads(32, 8, 128, torch.bfloat16, torch.bfloat16, frozenset({None, 3})),
    Heads(14, 2, 64, torch.bfloat16, torch.bfloat16, frozenset({None})),
    Heads(8, 4, 256, torch.bfloat16, torch.bfloat16, frozenset({None, 3})),
    Heads(16, 8, 128, torch.bfloat16, FP8, frozenset({None})),
]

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
    build_modules(MODULES, GATES, lambda *_: None)
    yield {"name": "FlashInfer modules", "seconds": round(time.perf_counter() - start, 1)}
    from ....engine.backends.cuda.startup.selfcheck import TOLERANCE, attention_error

    hidden, mlp = scaled((4096, 14336), (72, 40))
    for rows in (1, 37):
        for name, error in layer_errors(device, dtype, rows, hidden, mlp).items():
            yield within(f"{name}, {rows} rows", error, LIMIT)
    for rows, width, normalize in ((1, 768, True), (37, 200, False), (scaled(1500, 50), 768, True)):
        shape = scaled((60, width, 2048), (10, 40, 72))
        error = experts_error(device, dtype, rows, shape, 8, normalize=normalize)
        yield within(f"experts, {rows} rows", error, LIMIT)
    groupings = ((16, 8), (14, 2), (5, 1))
    for heads in MODULES + [replace(MODULES[0], num_heads=q, num_kv_heads=k) for q, k in groupings]:
        error = attention_error(heads, device, qk_norm=heads.num_heads % 3 == 2)
        kind = f"{heads.num_heads}/{heads.num_kv_heads} heads of {heads.head_dim}"
        name = f"attention, {kind}, {heads.kv_dtype}, windows {set(heads.windows)}"
        yield within(name, error, TOLERANCE)
    vocab_size, steps = scaled((151936, 20), (700, 1))
    wrong = wrong_draws(device, vocab_size, steps)
    yield within(f"sampling, tokens of {steps * len(SAMPLINGS)} that differ", len(wrong), 0)
    waits: set[str] = set()
    with noting_waits(waits):
        torch.ones(1, device=device).item()
    if not IS_REHEARSAL:  # which has no device to wait for
        yield {"name": "a planted wait for the device is noticed", "ok": bool(waits)}


def layer_errors(
    device: torch.device, dtype: torch.dtype, rows: int, hidden: int, mlp: int
) -> dict[str, float]:
    from ....engine.backends.cuda.layers import CudaLayers

    noise = partial(_noise, torch.Generator(device).manual_seed(0), dtype)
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
        function = ACTIVATIONS[name]
        gated = layers.gated_linear(gates, ups, name)(x.to(dtype))
        pairs[f"{name} gate"] = gated, function(x @ gate.T) * (x @ up.T)
    return {name: float((a - b).norm() / b.norm()) for name, (a, b) in pairs.items()}


def experts_error(
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    shape: tuple[int, int, int],  # (experts, width, hidden)
    top_k: int,
    *,
    normalize: bool,
) -> float:
    """The worst row's, against running every expert on every row."""
    from ....engine.backends.cuda.layers import CudaLayers

    noise = partial(_noise, torch.Generator(device).manual_seed(0), dtype)
    count, width, hidden = shape
    x, router = noise(rows, hidden), noise(count, hidden, scale=hidden**-0.5)
    x[:, 0], router[0, 0] = 1, 1  # a favourite, whose list takes several tiles
    gate, up = noise(2, *shape, scale=hidden**-0.5)
    down = noise(count, hidden, width, scale=width**-0.5)
    gates, ups, downs = (list(tensor.cpu().numpy()) for tensor in (gate, up, down))
    spec = ExpertsSpec(width, count=count, top_k=top_k, normalize=normalize)
    mix = CudaLayers(device, dtype, rows).experts(ExpertsShard(spec, gates, ups, downs))
    logits = x.to(dtype) @ router.to(dtype).T  # rounded alike, so that both choose alike
    actual, logits = mix(x.to(dtype), logits), logits.float()

    ranks = logits.argsort(dim=1, descending=True, stable=True).argsort(1)
    shares = logits.softmax(1) * (ranks < top_k)
    if normalize:
        shares /= shares.sum(1, keepdim=True)
    outputs = (functional.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT  # [experts, rows, hidden]
    expected = (outputs * shares.T[:, :, None]).sum(0)
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())


def _noise(generator: torch.Generator, dtype: torch.dtype, *shape: int, scale: float = 1) -> Tensor:
    """float32, with values that `dtype` holds exactly."""
    values = torch.randn(shape, generator=generator, device=generator.device)
    return (values * scale).to(dtype).float()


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

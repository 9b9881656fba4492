"""Each operation of `Layers` on the kernels, against the reference back end's."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from stoker.engine.backends.common.batch import Batch
from stoker.engine.backends.cpu._native import PAGE_SIZE, Program
from stoker.engine.backends.cpu.layers import Activation, RecordingLayers
from stoker.engine.backends.reference.attention import attention_layer
from stoker.engine.backends.reference.backend import ReferenceModel
from stoker.engine.backends.reference.convolution import convolution_layer
from stoker.engine.backends.reference.delta import delta_layer
from stoker.engine.backends.reference.indexer import indexer_layer
from stoker.engine.cache.spec import CacheSpec
from stoker.engine.loading.layers import (
    AttentionShard,
    ConvolutionShard,
    DeltaShard,
    ExpertBiases,
    ExpertsShard,
    IndexerShard,
)
from stoker.engine.models.common.builder import Steering
from stoker.engine.models.common.specs import (
    ConvolutionSpec,
    DeltaSpec,
    ExpertsSpec,
    IndexerSpec,
    NormSpec,
    QueryGrowth,
)
from stoker.engine.step import Chunk, StepPlan

NUM_PAGES = 8


def noise(*shape, scale=1.0):
    return np.random.default_rng(shape).normal(0, scale, shape).astype(np.float32)


def worst_error(actual, expected):
    expected = np.asarray(expected)
    return (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


class Kernel:
    """One operation, for one sequence."""

    def __init__(self, instruction_set, build, width, *caches, state=None):
        self.program = program = Program(instruction_set, 2, False)
        for cache in caches:
            program.storage.add_cache(0, cache.num_kv_heads, cache.head_dim)
        if state:
            program.storage.add_state(state.num_values)
        self.x = Activation(program.rows(width), width, [])
        self.out = build(RecordingLayers(program))(self.x)
        program.storage.allocate(NUM_PAGES, 1)

    def __call__(self, x, start=0, is_decode=False):
        self.x.rows.resize(len(x))
        self.x.rows.padded()[:, : x.shape[1]] = x
        positions = np.arange(start, start + len(x), dtype=np.int32)
        tables = [np.arange(NUM_PAGES, dtype=np.int32)[None]]
        self.program.run(positions, positions, 0 * positions, tables, positions[:0], is_decode)
        return self.out.rows.padded()[:, : self.out.width].copy()


def compare(instruction_set, build, x):
    expected = build(ReferenceModel(torch.device("cpu"), torch.float32))(torch.tensor(x))
    return worst_error(Kernel(instruction_set, build, x.shape[1])(x), expected)


ARITHMETIC = {
    "add": lambda ops: lambda x: ops.add(ops.columns(x, 0, 33), ops.columns(x, 37, 70)),
    "multiply": lambda ops: lambda x: ops.multiply(x, ops.scale(x, -0.5)),
    "broadcast": lambda ops: lambda x: ops.multiply(x, ops.columns(x, 5, 6)),
    "silu": lambda ops: lambda x: ops.activate(x, "silu"),
    "gelu": lambda ops: lambda x: ops.activate(x, "gelu_tanh"),
    "sigmoid": lambda ops: lambda x: ops.activate(x, "sigmoid"),
    "soft_cap": lambda ops: lambda x: ops.soft_cap(x, 3.0),
    "signed_sqrt": lambda ops: lambda x: ops.activate(x, "signed_sqrt"),
    "spread": lambda ops: lambda x: ops.spread(ops.columns(x, 0, 33), 3, ops.columns(x, 4, 7)),
    "repeat": lambda ops: lambda x: ops.spread(ops.columns(x, 0, 33), 2, None),
    "mean": lambda ops: lambda x: ops.mean(x, 4),
    "dot": lambda ops: lambda x: ops.dot(x, ops.activate(x, "silu"), 4),
    "group_norm": lambda ops: ops.group_norm(noise(8200), 20, 1e-6),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic(instruction_set, name):
    x = noise(3, 8200, scale=4)
    x[0, :2] = 1e4, -1e4
    assert compare(instruction_set, ARITHMETIC[name], x) < 1e-5


@pytest.mark.parametrize(
    "fields",
    [
        {"gate": "clamped_swiglu", "normalize": True, "has_bias": True},
        {"gate": "gelu_tanh", "normalize": False},
        {"scoring": "sigmoid", "normalize": True},
        {"scoring": "sigmoid", "normalize": False},
    ],
)
def test_experts(instruction_set, fields):
    spec = ExpertsSpec(40, count=7, top_k=3, **fields)
    (gates, ups), downs = noise(2, 7, 40, 50, scale=0.7), noise(7, 50, 40)
    biases = ExpertBiases(*noise(2, 7, 40), noise(7, 50, scale=20)) if spec.has_bias else None
    steering = Steering(noise(7) if spec.scoring == "sigmoid" else None, 1 + noise(1, 7)[0] ** 2)
    shard = ExpertsShard(spec, gates, ups, downs, biases, steering)

    def build(layers):
        mix = layers.experts(shard)
        return lambda x: mix(x, layers.columns(x, 0, 7))

    assert compare(instruction_set, build, noise(30, 50)) < 0.02


@pytest.mark.parametrize(
    "fields",
    [
        {"rotary_gain": 1.3, "frequencies": noise(5)},
        {"frequencies": noise(0), "v_norm": True},
        {"score_cap": 1.5},
        {"sinks": 4 + noise(6)},
        {"query_growth": QueryGrowth(0.4, 50)},
    ],
    ids=str,
)
@pytest.mark.parametrize("window", [None, 45])
def test_attention(instruction_set, fields, window):
    cache, length = CacheSpec(2, 48, window), NUM_PAGES * PAGE_SIZE
    usual = {"frequencies": noise(24), "qk_norm": None, "eps": 1e-6, "scale": 0.15}
    shard, x = AttentionShard(0, 6, cache, **usual | fields), noise(length, 10 * 48)
    batch = Batch.of(StepPlan(chunks=[Chunk(0, 0, [0] * length, False)]))
    expected = attention_layer(shard, torch.tensor)(
        torch.tensor(x), batch, [torch.arange(length)], torch.zeros(2, length, 2, 48)
    )
    kernel = Kernel(instruction_set, lambda layers: layers.attention(shard), x.shape[1], cache)
    assert worst_error(kernel(x), expected) < 0.015


@pytest.mark.parametrize(("group", "top_k"), [(4, 5), (3, 1)])
def test_attention_by_an_indexer_is_right_and_the_same_in_chunks(instruction_set, group, top_k):
    spec = IndexerSpec(num_heads=3, head_dim=20, group=group, top_k=top_k, norm=NormSpec(1e-6))
    indexer = IndexerShard(1, spec, noise(4), 1.2, tuple(1 + noise(2, 20, scale=0.2)))
    shard = AttentionShard(0, 2, CacheSpec(1, 32), noise(4), None, 0, 0.2)
    length, x = NUM_PAGES * PAGE_SIZE, noise(NUM_PAGES * PAGE_SIZE, 128 + 80)
    common = Batch.of(StepPlan(chunks=[Chunk(0, 0, [0] * length, False)])), [torch.arange(length)]
    qkv, qk = torch.tensor(x).split(128, dim=1)
    visible = indexer_layer(indexer, torch.tensor)(qk, *common, torch.zeros(2, length, 1, 20))
    cache = torch.zeros(2, length, 1, 32)
    expected = attention_layer(shard, torch.tensor)(qkv, *common, cache, visible).numpy()

    def build(ops):
        attend = ops.indexed_attention(shard, indexer)
        return lambda x: attend(ops.columns(x, 0, 128), ops.columns(x, 128, 208))

    kernel = Kernel(instruction_set, build, x.shape[1], shard.cache, spec.cache)
    whole = kernel(x)
    errors = np.linalg.norm(whole - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.quantile(errors, 0.95) < 0.015  # rounding to bf16 decides a few close choices
    cuts = pairwise([0, 7, 8, 130, 131, 200, length])
    assert np.array_equal(np.vstack([kernel(x[a:b], a) for a, b in cuts]), whole)


def test_a_convolution_goes_on_from_its_accepted_inputs(instruction_set):
    shard = ConvolutionShard(0, ConvolutionSpec(0, 21, taps=4, dilation=3), noise(21, 4))
    x, state = noise(30, 21), shard.spec.state
    expected = convolution_layer(shard, torch.tensor)(
        torch.tensor(x), torch.zeros(state.num_values)
    )
    kernel = Kernel(instruction_set, lambda ops: ops.convolution(shard), 21, state=state)
    parts = [kernel(x[:4]), kernel(np.vstack([x[4:7], x[:2]]), 4, True)[:3]]
    kernel.program.accept_drafts({0: 2})
    assert worst_error(np.vstack([*parts, kernel(x[7:], 7)]), expected) < 1e-6


@pytest.fixture(
    params=[
        {"num_key_heads": 2, "group": 2, "key_dim": 128, "value_dim": 128, "taps": 4},
        {"num_key_heads": 2, "group": 3, "key_dim": 20, "value_dim": 70, "taps": 2, "tiled": True},
        {
            "num_key_heads": 3,
            "group": 1,
            "key_dim": 8,
            "value_dim": 6,
            "taps": 1,
            "gate": "sigmoid",
        },
    ],
    ids=["real", "tiled", "small"],
)
def delta(request, instruction_set):
    """A layer, its kernel and its input."""
    spec = DeltaSpec(layer=0, eps=1e-6, **request.param)
    keys, heads = spec.num_key_heads * spec.key_dim, spec.num_key_heads * spec.group
    channels = 2 * keys + heads * spec.value_dim
    weights = noise(channels, spec.taps), noise(heads) ** 2 / 9, noise(1, heads)[0]
    shard = DeltaShard(0, spec, *weights, noise(spec.value_dim))
    x = noise(70, channels + heads * (spec.value_dim + 2))
    kernel = Kernel(
        instruction_set, lambda ops: ops.gated_delta(shard), x.shape[1], state=spec.state
    )
    return shard, kernel, x


def test_the_delta_rule_and_its_state(delta):
    shard, kernel, x = delta
    state = torch.zeros(shard.spec.state.num_values)
    kernel.program.storage.states()[:] = -1  # NaN
    assert worst_error(kernel(x), delta_layer(shard, torch.tensor)(torch.tensor(x), state)) < 1e-4
    assert worst_error(kernel.program.storage.states().view(np.float32), state[None]) < 1e-5


def test_chunks_and_rejected_drafts_change_no_bit_of_the_delta_rule(delta):
    _, kernel, x = delta
    whole = kernel(x)
    parts = [kernel(x[:1]), kernel(x[1:30], 1), kernel(x[30:31], 30, True)]
    parts.append(kernel(np.vstack([x[31:34], x[:2]]), 31, True)[:3])
    kernel.program.accept_drafts({0: 2})
    parts += kernel(np.vstack([x[34:35], x[:4]]), 34, True)[:1], kernel(x[35:], 35)
    assert np.array_equal(np.vstack(parts), whole)

"""The kernels for quantised weights, against the `gguf` package's reading of the same bytes."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from stoker.engine.backends.cpu._native import Program
from stoker.engine.backends.cpu.layers import Activation, RecordingLayers
from stoker.engine.loading.formats.blocks import PACKED_KINDS, Blocks
from stoker.engine.loading.formats.matrix import dense
from stoker.engine.loading.layers import ExpertsShard
from stoker.engine.models.common.specs import ExpertsSpec

KINDS = sorted(PACKED_KINDS - {"FP8"})  # which has no kernel, and becomes Q8_0
FP16_FIELDS = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "MXFP4": [], "NVFP4": []}  # or [0]
FP16_FIELDS |= {kind: [0, 2] for kind in ("Q4_K", "Q5_K", "Q4_1")}


def random_matrix(kind, rows=45, depth=512, seed=0, fill=None):
    """Random bytes, with fp16 scales of either sign, subnormal ones among them."""
    rng = np.random.default_rng(seed)
    size, num_bytes = (32, 19) if kind == "INT4" else GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    blocks = rng.integers(256, size=(rows, depth // size, num_bytes), dtype=np.uint8)
    if fill is not None:
        blocks[:] = fill
    for offset in FP16_FIELDS.get(kind, [0]):
        scales = rng.normal(0, 1e-4, (*blocks.shape[:2], 1)).astype(np.float16)
        blocks[..., offset : offset + 2] = scales.view(np.uint8)
    if kind == "MXFP4":
        blocks[..., 0] = rng.integers(110, 116, blocks.shape[:2])
    if kind == "NVFP4":
        blocks[..., :4] &= 0x7F if fill is None else 0x3F
    if kind == "INT4":
        blocks[..., 2] = rng.integers(17, size=blocks.shape[:2])
    return Blocks(kind, blocks, size, depth)


def apply(instruction_set, layer, x, quantize=False):
    """`layer(recorder)` gives the operation."""
    program = Program(instruction_set, 2, False)
    rows = program.rows(x.shape[1])
    out = layer(RecordingLayers(program, quantize=quantize))(Activation(rows, x.shape[1], []))
    rows.resize(len(x))
    rows.padded()[:, : x.shape[1]] = x
    run(program, np.zeros(1, np.int32))
    return out.rows.padded()[:, : out.width].copy()


def run(program, tokens):
    program.storage.allocate(1, 1)
    zeros = np.zeros_like(tokens)
    program.run(tokens, zeros, zeros, [zeros[None]], zeros, 0)


def multiply(instruction_set, matrix, x, **options):
    return apply(instruction_set, lambda layers: layers.linear([matrix], None), x, **options)


def inputs(rows, depth):
    return np.random.default_rng(1).normal(size=(rows, depth)).astype(np.float32)


def relative_error(actual, expected):
    """That of the worst row."""
    return (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.parametrize("kind", KINDS)
def test_a_product_is_right_and_the_same_for_any_number_of_rows(instruction_set, kind):
    matrix, x = random_matrix(kind), inputs(37, 512)
    x[3, 70] = 3000  # as real models' activations have
    x[4] *= 1e-12
    whole = multiply(instruction_set, matrix, x)
    assert relative_error(whole, x.astype(float) @ dense(matrix).T) < 0.02
    for count in range(1, 10):
        assert np.array_equal(multiply(instruction_set, matrix, x[-count:]), whole[-count:])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_codes_on_both_sides_overflow_nothing(instruction_set, kind, fill):
    matrix = random_matrix(kind, fill=fill)
    patterns = [[1], [-1], [1, 1, 0, 0], [1, 0], [1, 1] + [0] * 14, [0, 0, -1, 0]]
    x = np.array([np.resize(pattern, 512) for pattern in patterns], np.float32)
    expected = x @ dense(matrix).T
    assert (
        np.abs(multiply(instruction_set, matrix, x) - expected).max()
        <= 0.02 * np.abs(expected).max()
    )


@pytest.mark.parametrize(
    ("kind", "first", "end"), [("Q4_K", 96, 416), ("Q6_K", 288, 512), ("Q5_0", 40, 330)]
)
def test_a_shard_may_be_cut_inside_a_block(instruction_set, kind, first, end):
    matrix, x = random_matrix(kind), inputs(3, end - first)
    expected = x @ dense(matrix)[5:40, first:end].T
    assert relative_error(multiply(instruction_set, matrix[5:40][:, first:end], x), expected) < 0.02


def test_the_parts_of_one_projection_may_differ_in_type(instruction_set):
    kinds = {"Q5_0": 64, "Q4_K": 20, "Q4_1": 7, "Q6_K": 37}  # the third has no kernel
    parts = [random_matrix(kind, rows) for kind, rows in kinds.items()]
    x, bias = inputs(9, 512), inputs(1, 128)[0]
    actual = apply(instruction_set, lambda layers: layers.linear(parts, bias), x)
    assert (
        relative_error(actual, x @ np.vstack(list(map(dense, parts)), dtype=np.float32).T + bias)
        < 0.02
    )


@pytest.mark.parametrize("up_kind", ["Q4_K", "Q6_K"])
def test_a_gate_may_differ_in_type_from_its_up_projection(instruction_set, up_kind):
    gate, up, x = random_matrix("Q4_K"), random_matrix(up_kind, seed=2), inputs(5, 512)
    gates = x @ dense(gate).T
    actual = apply(instruction_set, lambda layers: layers.gated_linear(gate, up, "silu"), x)
    assert relative_error(actual, gates / (1 + np.exp(-gates)) * (x @ dense(up).T)) < 0.04


def test_a_matrix_may_have_gains_and_its_own_order_of_columns(instruction_set):
    def shuffled(seed):
        rng = np.random.default_rng(seed)
        order = rng.permutation(np.r_[np.arange(300), [-1] * 52]).astype(np.int32)
        gains = rng.uniform(1, 90, 45).astype(np.float32)
        return replace(
            random_matrix("INT4", depth=352, seed=seed), depth=300, order=order, gains=gains
        )

    gate, x = shuffled(0), inputs(5, 300)
    gates = x @ dense(gate).T
    for up in shuffled(1), replace(shuffled(1), order=gate.order):
        actual = apply(instruction_set, lambda ops, up=up: ops.gated_linear(gate, up, "silu"), x)
        assert relative_error(actual, gates / (1 + np.exp(-gates)) * (x @ dense(up).T)) < 0.04


def test_experts_mix_any_number_of_rows():
    def matrices(rows, depth):
        return [random_matrix("Q8_0", rows, depth, seed) for seed in range(8)]

    x, router = inputs(1030, 64), inputs(8, 64)[::-1].copy()
    gates, downs = matrices(32, 64), matrices(64, 32)
    shard = ExpertsShard(ExpertsSpec(32, count=8, top_k=2, normalize=True), gates, gates, downs)

    def mixture(layers):
        route, mix = layers.router(router, None), layers.experts(shard)
        return lambda x: mix(x, route(x))

    whole, tail = (apply("portable", mixture, y) for y in (x, x[1020:]))
    assert np.array_equal(whole[1020:], tail)
    assert tail.any(axis=1).all()


@pytest.mark.parametrize("kind", KINDS)
def test_embeddings_are_read_back_exactly(kind):
    matrix, program = random_matrix(kind), Program("portable", 1, False)
    out = RecordingLayers(program).embedding_and_head(matrix, None, 0, 1.0)[0]()
    run(program, np.arange(45, dtype=np.int32))
    assert np.array_equal(out.rows.padded()[:, : out.width], dense(matrix))


def test_floats_are_rounded_to_8_bits_on_request(instruction_set):
    weight, x = inputs(50, 300)[::-1] * np.float32(1e-3), inputs(4, 300)
    weight[7] = 0
    error = relative_error(multiply(instruction_set, weight, x, quantize=True), x @ weight.T)
    assert 0.003 < error < 0.02


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(instruction_set, value):
    x = inputs(3, 512)
    x[1, 300], x[2] = value, 0
    out = multiply(instruction_set, random_matrix("Q4_K"), x)
    assert np.isfinite(out).all(axis=1).tolist() == [True, False, True]
    assert not np.isfinite(out[1]).any()
    assert not out[2].any()

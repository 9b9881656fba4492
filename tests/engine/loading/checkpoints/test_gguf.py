"""A GGUF file gives the model that it was made from, or one clear line."""

import logging
import os
import random
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from stoker.engine.cache.pieces import Piece
from stoker.engine.cache.tiers.disk.kvfile import KvFile, KvWriter, UnusableError
from stoker.engine.hardware import host
from stoker.engine.loading.checkpoints.opening import config_at, open_checkpoint
from stoker.engine.loading.checkpoints.safetensors import Safetensors
from stoker.engine.loading.fingerprint import make_kv_identity
from stoker.engine.loading.formats.blocks import Blocks
from stoker.engine.loading.formats.matrix import dense
from stoker.engine.models.llama import LlamaConfig, LlamaGguf
from stoker.engine.models.registry import FAMILIES, gguf_model_types, read_config
from stoker.ipc.errors import StartupError
from stoker.ipc.settings import EngineSettings
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import load, score
from tests.support.fake_model import engine_info
from tests.support.gguf_files import convert

SIZES = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 32}  # whole blocks of 32
TOKENS = random.Random(0).choices(range(515), k=90)  # longer than the windows


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), **SIZES)


def checkpoint_at(path):
    return open_checkpoint(EngineSettings(model_path=str(path)))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("qwen3_moe", {}),
        ("gemma3_text", {"query_pre_attn_scalar": 32}),
    ],
)
def test_each_family_scores_as_its_safetensors_do(tmp_path, family, fields):
    folder = write_checkpoint(tmp_path, family, **SIZES, **fields)
    path = convert(folder, tmp_path / "model.gguf", kind="BF16")
    ours, original = (score(load(model, "reference"), TOKENS) for model in (path, folder))
    assert ours == pytest.approx(original, abs=1e-4)


def test_a_new_family_cannot_take_over_the_files_of_the_one_that_it_subclasses():
    class InheritsGguf(LlamaConfig, frozen=True):
        pass

    class InheritsName(LlamaConfig, frozen=True):
        gguf = type("NewGguf", (LlamaGguf,), {})

    for family in (InheritsGguf, InheritsName):
        with pytest.raises(TypeError, match="llama and new both claim the GGUF architecture"):
            gguf_model_types(FAMILIES | {"new": family})


def test_quantised_matrices_stay_so_with_their_rows_in_order(llama, tmp_path):
    checkpoint = checkpoint_at(convert(llama, tmp_path / "a.gguf", kind="Q8_0"))
    name = "model.layers.1.self_attn.k_proj.weight"
    matrix = checkpoint.matrix(name, 96, 96)
    assert isinstance(matrix, Blocks)
    original = Safetensors(llama).tensor(name, 96, 96).astype(np.float32)
    assert np.abs(dense(matrix) - original).max() < 0.005
    assert list(checkpoint.quantized) == ["Q8_0"]


def test_rope_scaling_is_read_in_each_form(llama, tmp_path):
    def rope(metadata, tensors=None):
        keys = {f"llama.rope.{key}": value for key, value in metadata.items()}
        return config_at(convert(llama, tmp_path / "a.gguf", keys, tensors)).rope

    plain = read_config(llama).rope
    assert rope({"scaling.type": "none", "scaling.factor": 4.0}) == plain
    linear = replace(plain, rope_type="linear", factor=4.0)
    assert rope({"scaling.factor": 4.0}) == rope({"scale_linear": 4.0}) == linear
    yarn = {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 64}
    assert rope(yarn) == replace(linear, rope_type="yarn", original_max_position_embeddings=64)
    unused = {"attn_factor": 0.878, "beta_fast": 16.0, "beta_slow": 2.0, "ext_factor": 0.5}
    stated = rope(yarn | {f"scaling.yarn_{key}": value for key, value in unused.items()})
    assert (stated, stated.magnitude) == (rope(yarn), pytest.approx(1.1386, abs=1e-4))
    divisors = np.linspace(1, 8, 16, dtype=np.float32)
    stretched = rope({}, {"rope_freqs.weight": divisors})
    assert stretched.frequencies(32) == pytest.approx(plain.frequencies(32) / divisors)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_moe"])
def test_as_in_llama_cpp_only_gemma_has_windows(tmp_path, family):
    folder = write_checkpoint(tmp_path, family, sliding_window=9, **SIZES)
    assert config_at(convert(folder, tmp_path / "a.gguf")).windows == ()


def test_a_split_model_is_whole_from_any_part_and_needs_them_all(llama, tmp_path):
    digest = checkpoint_at(convert(llama, tmp_path / "whole.gguf")).digest()
    first = convert(llama, tmp_path / "a.gguf", tensors_per_file=8)
    second = tmp_path / "a-00002-of-00003.gguf"
    assert checkpoint_at(first).digest() == checkpoint_at(second).digest() == digest
    changed = convert(llama, tmp_path / "b.gguf", tensors={"output_norm.weight": np.ones(96, "f")})
    assert checkpoint_at(changed).digest() != digest
    renamed = second.rename(tmp_path / "renamed.gguf")
    with pytest.raises(StartupError, match=f"^{second} is missing"):
        config_at(first)
    with pytest.raises(StartupError, match="a part of a model in 3 files"):
        config_at(renamed)


def test_stored_kv_serves_the_same_file_under_any_name_and_no_other(llama, tmp_path):
    def model(name, kind="Q8_0", **changes):
        path = convert(llama, tmp_path / name, kind=kind, **changes)
        return make_kv_identity(EngineSettings(model_path=str(path)), engine_info())

    first, stored = model("a.gguf"), tmp_path / "kv"
    with stored.open("wb") as file:
        KvWriter(file, first, bytes(4), [Piece("all", 0, 1)]).append(
            bytes(first.sizes.row_bytes["all"])
        )
    assert KvFile(stored, model("b.gguf", metadata={"general.name": "other"})).tokens == [0]
    for other, cause in [
        (model("c.gguf", "Q4_0"), "quantization 'Q8_0', and this model's has 'Q4_0'"),
        (model("d.gguf", metadata={"llama.rope.freq_base": 5e4}), "the rope"),
        (model("e.gguf", tensors={"output_norm.weight": np.ones(96, "f")}), "the weights"),
    ]:
        assert other.folder_name != first.folder_name
        with pytest.raises(UnusableError, match=cause):
            KvFile(stored, other)


def test_a_tensor_out_of_place_is_refused(llama, tmp_path):
    path = convert(llama, tmp_path / "a.gguf")
    reader = gguf.GGUFReader(path, "r+")
    reader.tensors[1].field.parts[-1][0] -= 32  # its offset
    with pytest.raises(StartupError, match="is damaged"):
        config_at(path)


def test_a_header_that_leaves_out_a_tensor_is_refused(tmp_path):
    """The model would load without its head, with every other tensor read from the wrong place."""
    folder = write_checkpoint(tmp_path, tie_word_embeddings=True, **SIZES)
    path = convert(folder, tmp_path / "a.gguf", tensors={"output.weight": np.ones((515, 96), "f")})
    reader = gguf.GGUFReader(path, "r+")
    assert reader.tensors[-1].name == "output.weight"
    reader.fields["GGUF.tensor_count"].parts[-1][0] -= 1
    with pytest.raises(StartupError, match=r"is damaged: \d+ bytes at its end belong to no tensor"):
        config_at(path)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (b"GGUF\3\0\0\0", b"GGUF\0\0\0\3", "it is big-endian"),
        (b"GGUF\3", b"GGUF\1", "it is of version 1"),
        (b"llama.rope.freq_base", b"llama.context_length", "'llama.context_length' twice"),
        (b"blk.1.attn_k.weight", b"blk.0.attn_k.weight", "is damaged"),
        (b"output_norm.weight\1", b"output_norm.weight\5", "has 5 dimensions"),
    ],
)
def test_a_header_that_breaks_the_format_is_refused(llama, tmp_path, old, new, problem):
    path = convert(llama, tmp_path / "a.gguf")
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(StartupError, match=problem):
        config_at(path)


def test_a_file_cut_anywhere_is_called_truncated(llama, tmp_path):
    path = convert(llama, tmp_path / "a.gguf")
    for size in [path.stat().st_size - 1, 20_000, *range(9000, 4, -331), 4]:
        os.truncate(path, size)
        with pytest.raises(StartupError, match=f"is truncated: it ends after {size} bytes"):
            config_at(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(StartupError, match="is not a GGUF file"):
        config_at(path)


@pytest.mark.parametrize(
    ("metadata", "tensors", "problem"),
    [
        ({"general.architecture": "mamba"}, {}, "the architecture 'mamba'"),
        ({"llama.expert_count": 8}, {}, "the tensor 'blk.0.ffn_down.weight'"),
        ({"llama.logit_scale": 0.5}, {}, "llama.logit_scale = 0.5"),
        ({"llama.attention.causal": False}, {}, "not causal"),
        ({"llama.rope.dimension_count": 16}, {}, "on 16 of a head's 32 channels"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "'longrope' rope scaling"),
        ({"llama.rope.scaling.attn_factor": 0.0}, {}, "attn_factor = 0"),
        ({"llama.attention.head_count_kv": [3, 1]}, {}, "attention.head_count_kv"),
        ({"llama.block_count": None}, {}, "block_count"),
        ({"llama.block_count": 1}, {}, "the tensor 'blk.1."),
        ({"llama.feed_forward_length": 32}, {}, r"has the shape \(64, 96\)"),
        ({}, {"blk.0.ffn_up.bias": np.ones(64, "f")}, "the tensor 'blk.0.ffn_up.bias'"),
        ({}, {"blk.1.attn_v.weight": None}, "lacks blk.1.attn_v.weight"),
    ],
)
def test_what_would_change_the_maths_is_refused(llama, tmp_path, metadata, tensors, problem):
    with pytest.raises(StartupError, match=f"^.*{problem}.*$"):
        load(convert(llama, tmp_path / "a.gguf", metadata, tensors))


@pytest.mark.parametrize(
    ("kind", "backend", "num_lines"),
    [("Q8_0", "cpu", 0), ("Q5_1", "cpu", 1), ("Q8_0", "reference", 1)],
)
def test_dequantising_is_said_once_and_the_file_is_let_go(
    llama, tmp_path, caplog, kind, backend, num_lines
):
    path = convert(llama, tmp_path / "a.gguf", kind=kind)
    with caplog.at_level(logging.INFO, "stoker"):
        runner = load(path, backend)
    assert sum(f"dequantising the {kind} " in line for line in caplog.messages) == num_lines
    assert not any(Path(each.path) == path for each in psutil.Process().memory_maps())
    errors = np.subtract(score(runner, TOKENS), score(load(llama, backend), TOKENS))
    assert np.abs(errors).mean() < (0.1 if kind == "Q8_0" else 0.5)


def test_room_is_reckoned_for_the_form_in_which_weights_are_kept(llama, tmp_path, monkeypatch):
    kept, expanded = (convert(llama, tmp_path / kind, kind=kind) for kind in ("Q8_0", "Q4_1"))
    size = (llama / "model.safetensors").stat().st_size
    monkeypatch.setattr(host, "free_memory", lambda: int(0.7 * size))
    for path, settings in (kept, {}), (llama, {"quantization": "int8"}):
        assert load(path, num_tokens=2, **settings).info.num_pages == 1
    with pytest.raises(StartupError, match=r"need \d+ MB .* Q4_1 dequantised, but \d+ MB are free"):
        load(expanded, num_tokens=2)


@pytest.mark.parametrize(
    ("backend", "settings", "problem"),
    [
        ("cpu", {"quantization": "int8"}, "is in Q8_0 already"),
        ("reference", {"quantization": "int8"}, "--quantization int8 needs the cpu back end"),
        ("reference", {"kv_cache_dtype": "int8"}, "--kv-cache-dtype int8 needs the cpu back end"),
        ("auto", {"kv_cache_dtype": "fp8"}, "fp8 needs the cuda back end, .* on the cpu one"),
    ],
)
def test_formats_that_cannot_be_honoured_are_refused(llama, tmp_path, backend, settings, problem):
    with pytest.raises(StartupError, match=problem):
        load(convert(llama, tmp_path / "a.gguf", kind="Q8_0"), backend, **settings)

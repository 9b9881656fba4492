"""The GGUF files of the Qwen models that have gated delta nets."""

import random

import numpy as np
import pytest
from safetensors.torch import load_file

from stoker.engine.loading.checkpoints.opening import config_at
from stoker.ipc.errors import StartupError
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import load, score
from tests.support.gguf_files import convert
from tests.support.qwen_checkpoints import FAMILIES
from tests.support.ranks import load_ranks

SIZES = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 32}  # whole blocks of 32
SIZES |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}
TOKENS = random.Random(0).choices(range(515), k=60)  # more than an indexer chooses


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def write(family):
        own = {name: size for name, size in SIZES.items() if "expert" not in name}
        sizes = own if family == "qwen3_5_text" else SIZES
        return write_checkpoint(tmp_path_factory.mktemp(family), family, **sizes)

    return {family: write(family) for family in FAMILIES}


def scores(path):
    return np.array(score(load(path, "reference"), TOKENS))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_scores_as_its_safetensors_do(folders, tmp_path, family):
    path = convert(folders[family], tmp_path / "a.gguf", kind="BF16")
    assert scores(path) == pytest.approx(scores(folders[family]), abs=1e-4)


@pytest.mark.parametrize(
    ("backend", "kind", "limit"), [("reference", "Q8_0", 1e-4), ("cpu", "BF16", 0.03)]
)
def test_ranks_divide_tiled_value_heads(folders, tmp_path, monkeypatch, backend, kind, limit):
    path = convert(folders["qwen3_5_text"], tmp_path / "a.gguf", kind=kind)
    error = scores(path) - score(load_ranks(monkeypatch, path, backend, 2), TOKENS)
    assert np.sqrt(np.mean(error**2)) < limit


def test_a_block_that_drafts_is_passed_over_and_experts_may_be_fused(folders, tmp_path):
    folder = folders["qwen3_5_moe_text"]
    weights = load_file(folder / "model.safetensors")
    tensors = {"blk.4.nextn.enorm.weight": np.ones(96, np.float32)}
    for layer in range(4):
        fused = weights[f"model.layers.{layer}.mlp.experts.gate_up_proj"].float().numpy()
        tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = fused
        tensors |= {f"blk.{layer}.ffn_{half}_exps.weight": None for half in ("gate", "up")}
    keys = {"block_count": 5, "nextn_predict_layers": 1, "feed_forward_length": None}
    keys["attention.recurrent_layers"] = [True, True, True, False, False]
    metadata = {f"qwen35moe.{key}": value for key, value in keys.items()}
    path = convert(folder, tmp_path / "a.gguf", metadata, tensors)
    assert scores(path) == pytest.approx(scores(folder), abs=1e-4)


def test_a_file_without_the_size_of_a_group_attends_to_all_and_says_so(folders, tmp_path, caplog):
    folder, metadata = folders["qwen4_exp_text"], {"qwen4exp.attention.compress_ratios": [0] * 4}
    error = np.abs(scores(convert(folder, tmp_path / "a.gguf", metadata)) - scores(folder))
    assert error[:35].max() < 1e-4 < error[35:].min()  # 8 groups of 4, and 3 tokens since
    assert "differs from the trained model's after 32 tokens" in caplog.text


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("ssm.time_step_rank", 4, "4 value heads cannot be divided among 3 key heads"),
        ("attention.compress_ratios", [0, 0, 0], "one size of group for all layers"),
        ("ple.head_offsets", [0], "the n-gram hash is not one of 4 heads"),
        ("ple.eos_token_id", None, "lacks its end token"),
        ("ple.layers", [9], "names layer 10, which does not exist"),
    ],
)
def test_metadata_that_does_not_add_up_is_refused(folders, tmp_path, key, value, words):
    path = convert(folders["qwen4_exp_text"], tmp_path / "a.gguf", {f"qwen4exp.{key}": value})
    with pytest.raises(StartupError, match=words):
        config_at(path)

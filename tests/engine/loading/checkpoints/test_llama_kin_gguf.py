"""The GGUF files of gpt-oss, Ministral 3, GLM, Phi-3, SmolLM3 and Mixtral."""

import random

import numpy as np
import pytest

from stoker.engine.loading.checkpoints.opening import config_at
from stoker.ipc.errors import StartupError
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import load, score
from tests.support.gguf_files import convert
from tests.support.llama_kin import MINISTRAL_YARN, long_rope
from tests.support.ranks import load_ranks

SIZES = {"hidden_size": 96, "intermediate_size": 64, "moe_intermediate_size": 64, "head_dim": 32}
TOKENS = random.Random(0).choices(range(515), k=90)  # longer than the windows
LONG_ROPE = {"rope_scaling": long_rope(12), "original_max_position_embeddings": 100}
LONG_ROPE |= {"partial_rotary_factor": 0.75}
MODELS = {
    "gpt_oss": {},
    "ministral3": {"rope_parameters": MINISTRAL_YARN | {"beta_fast": 4.0, "mscale_all_dim": 0.5}},
    "ministral3 as Mistral Small": {"rope_parameters": {"rope_theta": 1e6}},
    "glm4_moe": {"n_group": 1, "topk_group": 1},
    "glm4_moe plain": {"use_qk_norm": False, "attention_bias": False, "norm_topk_prob": False},
    "phi3": {"sliding_window": 75},
    "phi3 long": LONG_ROPE,
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "mixtral": {},
}


def converted(folder, name, metadata=None, tensors=None, kind="F32"):
    write_checkpoint(folder, name.split()[0], **SIZES | MODELS[name])
    return convert(folder, folder / "model.gguf", metadata, tensors, kind=kind)


@pytest.mark.parametrize(("name", "length"), [*((n, None) for n in MODELS), ("phi3 long", 200)])
def test_a_file_scores_as_its_safetensors_do(tmp_path, name, length):
    ours, original = (
        score(load(model, "reference", max_seq_len_override=length), TOKENS)
        for model in (converted(tmp_path, name), tmp_path)
    )
    assert ours == pytest.approx(original, abs=1e-4)


@pytest.mark.parametrize("name", ["gpt_oss", "phi3"])
def test_quantised_blocks_are_cut_for_two_ranks(tmp_path, monkeypatch, name):
    path = converted(tmp_path, name, kind="Q8_0")
    whole = score(load(path, "reference"), TOKENS)
    sharded = score(load_ranks(monkeypatch, path, "reference", 2), TOKENS)
    assert sharded == pytest.approx(whole, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "problem"),
    [
        ("gpt_oss", {"gpt-oss.rope.freq_base_swa": 5e3}, {}, "freq_base_swa other than"),
        ("glm4_moe", {"glm4moe.expert_group_count": 2}, {}, "1 of 2 groups of experts"),
        ("glm4_moe", {"glm4moe.expert_gating_func": 1}, {}, "expert_gating_func"),
        ("ministral3", {"mistral3.expert_count": 4}, {}, "experts in the architecture 'mistral3'"),
        ("phi3", {"phi3.rope.scaling.factor": 2.0}, {}, "'linear' rope scaling"),
        ("phi3 long", {}, {"rope_factors_long.weight": None}, "lacks rope_factors_long.weight"),
        ("phi3 long", {"phi3.rope.dimension_count": 16}, {}, "12 rope factors"),
        ("mixtral", {}, {"blk.0.ffn_up.0.weight": np.ones(4, "f")}, "'blk.0.ffn_up.0.weight'"),
    ],
)
def test_what_would_change_the_maths_is_refused(tmp_path, name, metadata, tensors, problem):
    with pytest.raises(StartupError, match=problem):
        config_at(converted(tmp_path, name, metadata, tensors))

"""gpt-oss, Ministral 3, GLM, Phi-3, SmolLM3 and Mixtral, against transformers."""

import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from stoker.engine.models.registry import read_config
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import load, score
from tests.support.llama_kin import MINISTRAL_YARN, long_rope
from tests.support.ranks import load_ranks
from tests.support.transformers_oracle import (
    assert_matches,
    fixture_of,
    reply_of,
    score_on_two_ranks,
)

PROMPT = random.Random(0).choices(range(500), k=130)
CHUNK = 50
LONG_ROPE = {"original_max_position_embeddings": 100, "rope_scaling": long_rope(48)}
MODELS = {
    "gpt_oss": {},
    "ministral3": {
        "head_dim": 128,
        "rope_parameters": MINISTRAL_YARN
        | {"original_max_position_embeddings": 40, "llama_4_scaling_beta": 0.3},
    },
    "glm4_moe": {"head_dim": 128},
    "phi3": {"head_dim": 96, "num_key_value_heads": 6, "sliding_window": 75},
    "phi3 long": LONG_ROPE  # Phi-4-mini's heads
    | {"hidden_size": 384, "head_dim": 128, "num_attention_heads": 3, "num_key_value_heads": 1}
    | {"partial_rotary_factor": 0.75, "sliding_window": 262144, "tie_word_embeddings": True},
    "smollm3": {"head_dim": 128, "num_hidden_layers": 4, "no_rope_layers": [1, 1, 0, 1]},
    "mixtral": {"head_dim": 128},
}
OTHER_SHAPES = {
    "gpt_oss odd": {"head_dim": 40, "num_attention_heads": 5, "num_key_value_heads": 1}
    | {"num_hidden_layers": 3, "num_local_experts": 3, "num_experts_per_tok": 3}
    | {"intermediate_size": 72, "sliding_window": 5},
    "gpt_oss of 128": {"num_hidden_layers": 1, "num_local_experts": 128, "num_key_value_heads": 2},
    "ministral3 odd": {"head_dim": 48, "num_key_value_heads": 2, "sliding_window": 75},
    "glm4_moe odd": {"head_dim": 42, "num_attention_heads": 12, "num_key_value_heads": 1}
    | {"n_routed_experts": 20, "num_experts_per_tok": 8, "n_group": 4, "topk_group": 4}
    | {"n_shared_experts": 2, "norm_topk_prob": False}
    | {"use_qk_norm": False, "attention_bias": False, "routed_scaling_factor": 0.4},
    "glm4_moe never dense": {"first_k_dense_replace": 0, "num_experts_per_tok": 6},
    "phi3 odd": {"head_dim": 80, "num_key_value_heads": 2, "partial_rotary_factor": 0.4},
    "smollm3 odd": {"head_dim": 20, "use_sliding_window": True, "sliding_window": 75},
    "mixtral odd": {"num_local_experts": 3, "num_experts_per_tok": 1, "sliding_window": 75},
}
SLOW = pytest.mark.slow
NAMES = [*MODELS, *(pytest.param(name, marks=SLOW) for name in OTHER_SHAPES)]
QUICK = ("gpt_oss", "glm4_moe", "phi3")  # which depart the most from Llama
FEW_NAMES = [n if n in QUICK else pytest.param(n, marks=SLOW) for n in MODELS | OTHER_SHAPES]
BACKENDS = ["reference", "cpu"]
SETTINGS = {"max_seq_len_override": 512}  # beyond a LongRoPE's original context

made = fixture_of(MODELS | OTHER_SHAPES)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", NAMES)
def test_a_family_matches_transformers(made, name, backend):
    folder, model = made(name)
    assert_matches(
        load(folder, backend, max_prefill_length=CHUNK, **SETTINGS), model, backend, PROMPT
    )


@pytest.mark.parametrize("name", FEW_NAMES)
def test_the_cpu_gives_the_same_bits_however_a_prompt_is_chunked(made, name):
    whole, chunked = (load(made(name)[0], max_prefill_length=n, **SETTINGS) for n in (512, 23))
    assert reply_of(whole, PROMPT) == reply_of(chunked, PROMPT)


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=SLOW)])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", FEW_NAMES)
def test_a_family_matches_transformers_when_sharded(made, monkeypatch, name, backend, size):
    folder, model = made(name)
    assert_matches(
        load_ranks(monkeypatch, folder, backend, size, **SETTINGS), model, backend, PROMPT
    )


@pytest.mark.parametrize("name", NAMES)
def test_the_config_that_transformers_5_writes_means_the_same(made, tmp_path, name):
    folder, model = made(name)
    model.config.save_pretrained(tmp_path)
    assert read_config(tmp_path) == read_config(folder)


@pytest.mark.parametrize("name", ["glm4_moe", "mixtral"])
def test_experts_load_from_the_fused_tensors_of_transformers_5(made, tmp_path, name):
    _, model = made(name)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_matches(load(tmp_path, "reference"), model, "reference", PROMPT)


@pytest.mark.parametrize("name", MODELS)
def test_a_family_runs_on_dummy_weights(made, name):
    logprobs = score(load(made(name)[0], dummy_weight=True), PROMPT[:20])
    assert np.isfinite(logprobs).all()
    assert np.std(logprobs) > 0.1


@pytest.mark.parametrize("length", [None, 100])
def test_longrope_takes_its_short_factors_unless_a_longer_context_is_asked_for(made, length):
    folder, model = made("phi3 long")
    runner = load(folder, "reference", max_seq_len_override=length)
    assert runner.info.context_length == 100
    assert_matches(runner, model, "reference", PROMPT[:96])


def test_glm_passes_over_its_draft_layer(made, tmp_path):
    folder, model = made("glm4_moe")
    write_checkpoint(tmp_path, "glm4_moe", **MODELS["glm4_moe"], num_nextn_predict_layers=1)
    weights = load_file(folder / "model.safetensors")
    draft = {n.replace("s.1.", "s.2.", 1): w.clone() for n, w in weights.items() if "rs.1." in n}
    draft["model.layers.2.eh_proj.weight"] = torch.ones(160, 320)
    save_file(weights | draft, tmp_path / "model.safetensors")
    assert_matches(load(tmp_path, "reference"), model, "reference", PROMPT)


@pytest.mark.parametrize(("family", "is_tied"), [("ministral3", True), ("mistral", False)])
def test_a_multimodal_mistral_runs_as_its_text_model(tmp_path, family, is_tied):
    write_checkpoint(tmp_path, family, tie_word_embeddings=is_tied)
    text = json.loads((tmp_path / "config.json").read_text())
    vision = {"model_type": "pixtral", "hidden_size": 8, "intermediate_size": 8, "head_dim": 8}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = {"model_type": "mistral3", "text_config": text, "vision_config": vision}
    (tmp_path / "config.json").write_text(json.dumps(config))
    stored = load_file(tmp_path / "model.safetensors")
    weights = {f"language_model.{name}": each.clone() for name, each in stored.items()}
    weights["vision_tower.ln_pre.weight"] = torch.ones(8)
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})
    model = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    assert_matches(load(tmp_path, "reference"), model, "reference", PROMPT)


@SLOW
@pytest.mark.parametrize("name", MODELS)
def test_a_server_with_two_ranks_scores_as_two_ranks_in_one_process(made, monkeypatch, name):
    folder, _ = made(name)
    logprobs = score_on_two_ranks(folder, PROMPT, "--max-seq-len-override", 512)
    expected = score(load_ranks(monkeypatch, folder, "cpu", 2, **SETTINGS), PROMPT)
    assert logprobs == pytest.approx(expected, abs=1e-5)

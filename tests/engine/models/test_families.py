"""Each family against transformers: a prompt in chunks, longer than any window, then a reply."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from stoker.engine.models.registry import read_config
from tests.support.engine import load, score
from tests.support.ranks import load_ranks
from tests.support.transformers_oracle import (
    assert_matches,
    assert_within_bf16,
    errors,
    fixture_of,
    score_on_two_ranks,
)

PROMPT = random.Random(0).choices(range(500), k=230)
CHUNK = 100
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 75, "max_window_layers": 1}
MODELS = {
    "llama": {"hidden_size": 168, "head_dim": 128, "rope_scaling": YARN},
    "mistral": {"head_dim": 128},
    "qwen2": LATE_WINDOW | {"rope_theta": 1e6, "tie_word_embeddings": True},
    "qwen3": LATE_WINDOW | {"head_dim": 128, "rope_scaling": YARN | {"attention_factor": 0.9}},
    "qwen3_moe": {"head_dim": 128},
    "qwen3_moe partly dense": {
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "norm_topk_prob": False,
        "use_sliding_window": True,
        "sliding_window": 75,
    },
    "gemma3_text": {"head_dim": 256, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}
SHARDED = ["qwen2", "qwen3_moe", "gemma3_text"]  # the others' weights are cut as Llama's are

made = fixture_of(MODELS)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", MODELS)
def test_a_family_matches_transformers(made, name, backend):
    folder, model = made(name)
    assert_matches(load(folder, backend, max_prefill_length=CHUNK), model, backend, PROMPT)


@pytest.mark.parametrize(("backend", "size"), [("reference", 4), ("cpu", 2)])
@pytest.mark.parametrize("name", SHARDED)
def test_a_family_matches_transformers_when_sharded(made, monkeypatch, name, backend, size):
    """Of the 3 KV heads, 2 ranks take uneven shares and 4 ranks replicate one."""
    folder, model = made(name)
    assert_matches(load_ranks(monkeypatch, folder, backend, size), model, backend, PROMPT)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_server_with_two_ranks_matches_transformers(made, name):
    folder, model = made(name)
    logprobs = score_on_two_ranks(folder, PROMPT, "--max-prefill-length", CHUNK)
    assert_within_bf16(errors(model, PROMPT, logprobs), model)


@pytest.mark.parametrize("name", MODELS)
def test_the_config_that_transformers_5_writes_means_the_same(made, tmp_path, name):
    folder, model = made(name)
    model.config.save_pretrained(tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    assert "rope_parameters" in fields
    assert "rope_theta" not in fields
    assert read_config(tmp_path) == read_config(folder)


def test_experts_load_from_the_fused_tensors_of_transformers_5(made, tmp_path, monkeypatch):
    _, model = made("qwen3_moe")
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_matches(load_ranks(monkeypatch, tmp_path, "reference", 2), model, "reference", PROMPT)


@pytest.mark.parametrize("root", ["language_model.model.", "model.language_model."])
def test_a_multimodal_gemma_runs_as_its_text_model(made, tmp_path, root):
    folder, _ = made("gemma3_text")
    text = json.loads((folder / "config.json").read_text())
    for implied in ("head_dim", "rope_theta", "rope_local_base_freq", "tie_word_embeddings"):
        del text[implied]
    config = {"model_type": "gemma3", "text_config": text, "vision_config": {"hidden_size": 8}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = load_file(folder / "model.safetensors")
    weights = {root + name.removeprefix("model."): weight for name, weight in weights.items()}
    save_file(weights | {"vision_tower.weight": torch.ones(8)}, tmp_path / "model.safetensors")
    assert score(load(tmp_path), PROMPT) == score(load(folder), PROMPT)

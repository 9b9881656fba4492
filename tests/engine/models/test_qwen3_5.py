"""The Qwen models that have gated delta nets, against transformers."""

import json
import random
from functools import cache, partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.models.qwen4_exp import modeling_qwen4_exp

from stoker.ipc.sampling import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import generate, load, score
from tests.support.ranks import load_ranks

PROMPT = random.Random(0).choices(range(500), k=130)
PROMPT[20] = PROMPT[49] = PROMPT[70] = PROMPT[71] = 2  # the end token, at which n-grams end
CHUNK = 50
REAL_HEADS = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
MODELS = {
    "qwen3_5_text": REAL_HEADS | {"linear_num_value_heads": 3, "tie_word_embeddings": True},
    "qwen3_5_text odd": {
        "layer_types": ["linear_attention", "full_attention"] + ["linear_attention"] * 2,
        "linear_key_head_dim": 24,
        "linear_value_head_dim": 40,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 12,
        "linear_conv_kernel_dim": 3,
        "attention_bias": True,
        "rope_parameters": YARN | {"partial_rotary_factor": 0.5, "rope_theta": 1e7},
    },
    "qwen3_5_moe_text": {},
    "qwen3_next": {"num_experts": 5, "norm_topk_prob": False, "mlp_only_layers": [1]},
    "qwen4_exp_text": {},
    "qwen4_exp_text odd": {
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "output_gate_type": None,
        "hc_count": 3,
        "hc_lowrank": 20,
        "indexer_n_heads": 2,
        "indexer_head_dim": 24,
        "indexer_budget": 30,
        "indexer_compress_ratio": 3,
        "ple_layer_ids": [1, 3],
        "ple_embed_dim": 72,
        "ple_conv_kernel_size": 2,
        "ngram_size": 4,
        "heads_per_ngram": 1,
        "seed": 7,
        "eos_token_id": [2, 5],
        "rope_scaling": YARN,
    },
}
BACKENDS = ["reference", "cpu"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a model's folder, and transformers' reading of it."""

    @cache
    def make(name):
        folder = write_checkpoint(tmp_path_factory.mktemp("m"), name.split()[0], **MODELS[name])
        return folder, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    return make


@pytest.fixture(autouse=True)
def _the_earlier_of_equal_groups(monkeypatch):
    """transformers leaves that choice to torch unless it is told otherwise."""
    stable = partial(modeling_qwen4_exp.select_topk_indices, deterministic=True)
    monkeypatch.setattr(modeling_qwen4_exp, "select_topk_indices", stable)


def assert_matches(runner, model, backend):
    sampling = Sampling(seed=1, logprobs=0, prompt_logprobs=0)
    (reply,) = generate(runner, [(PROMPT, 4, sampling)])
    logprobs = [entry.logprob for entry in reply.prompt_logprobs + reply.logprobs]
    ids = torch.tensor(PROMPT + reply.tokens)
    with torch.inference_mode():
        expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    error = np.abs(expected[:, 0].numpy() - logprobs)
    if backend == "reference":
        assert error.max() < 1e-3
        return
    assert np.median(error[-4:]) < 0.1, "the reply"
    if hasattr(model.config, "num_experts"):  # rounding gives a few tokens another expert
        error = np.sort(error)[: -len(error) // 20]
    assert np.sqrt(np.mean(error**2)) < 0.03


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MODELS)
def test_a_family_matches_transformers(made, name, backend):
    folder, model = made(name)
    assert_matches(load(folder, backend, max_prefill_length=CHUNK), model, backend)


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", list(MODELS)[1:])
def test_a_family_matches_transformers_when_sharded(made, monkeypatch, name, backend, size):
    folder, model = made(name)
    assert_matches(load_ranks(monkeypatch, folder, backend, size), model, backend)


@pytest.mark.parametrize("wrapper", ["qwen3_5", "qwen3_5_moe", "qwen4_exp"])
def test_a_multimodal_model_runs_as_its_text_model(made, tmp_path, wrapper):
    folder, _ = made(f"{wrapper}_text")
    text = json.loads((folder / "config.json").read_text())
    config = {"model_type": wrapper, "text_config": text, "vision_config": {"hidden_size": 8}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = load_file(folder / "model.safetensors")
    weights = {name.replace("model.", "model.language_model."): w for name, w in weights.items()}
    others = "model.visual.merger.norm.weight", "mtp.layers.0.input_layernorm.weight"
    save_file(weights | {name: torch.ones(8) for name in others}, tmp_path / "model.safetensors")
    ours, original = (score(load(each, "reference"), PROMPT[:20]) for each in (tmp_path, folder))
    assert ours == original

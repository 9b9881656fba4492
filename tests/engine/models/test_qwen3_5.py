"""The Qwen models that have gated delta nets, against transformers."""

import json
import random
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.qwen4_exp import modeling_qwen4_exp

from stoker.engine.backends.common.kv_exchange import KvExchange
from stoker.engine.loading.shard import Shard
from stoker.engine.models.registry import config_from, read_config
from stoker.engine.scheduler.cost import CostModel
from stoker.ipc.errors import StartupError
from stoker.ipc.sampling import Sampling
from tests.support.checkpoints import DEFAULTS
from tests.support.engine import generate, load, score
from tests.support.qwen_checkpoints import FAMILIES
from tests.support.ranks import load_ranks
from tests.support.transformers_oracle import (
    assert_matches,
    assert_within_bf16,
    errors,
    fixture_of,
    score_on_two_ranks,
)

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

made = fixture_of(MODELS)


@pytest.fixture(autouse=True)
def _the_earlier_of_equal_groups(monkeypatch):
    """transformers leaves that choice to torch unless it is told otherwise."""
    stable = partial(modeling_qwen4_exp.select_topk_indices, deterministic=True)
    monkeypatch.setattr(modeling_qwen4_exp, "select_topk_indices", stable)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MODELS)
def test_a_family_matches_transformers(made, name, backend):
    folder, model = made(name)
    assert_matches(load(folder, backend, max_prefill_length=CHUNK), model, backend, PROMPT)


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["qwen3_5_text odd", "qwen3_next", "qwen4_exp_text"])
def test_a_family_matches_transformers_when_sharded(made, monkeypatch, name, backend, size):
    folder, model = made(name)
    assert_matches(load_ranks(monkeypatch, folder, backend, size), model, backend, PROMPT)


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


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_server_with_two_ranks_matches_transformers(made, name):
    folder, model = made(name)
    logprobs = score_on_two_ranks(folder, PROMPT, "--max-prefill-length", CHUNK)
    assert_within_bf16(errors(model, PROMPT, logprobs), model)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("reference", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MODELS)
def test_a_reply_does_not_depend_on_chunks_company_snapshots_or_drafts(
    made, monkeypatch, name, backend
):
    """With so few tokens to choose from, many drafts are right and many are wrong."""
    monkeypatch.setattr(CostModel, "seconds", lambda _, work: 0.01 + 1e-5 * work.decode_row)
    folder, _ = made(name)
    sampling = Sampling(seed=1, logprobs=0, logit_bias={2: 50.0, 7: 51.0, 8: 52.0})
    requests = [([*PROMPT[:101], first, *[8, 8, 7] * 4], 24, sampling) for first in (11, 12, 13)]
    crowd = generate(load(folder, backend, max_prefill_length=13), requests)
    (alone,) = generate(load(folder, backend, speculation="none"), requests[-1:])
    assert crowd[-1].num_cached == 101
    assert 24 - crowd[-1].num_drafted < crowd[-1].num_steps < 24
    assert crowd[-1].tokens == alone.tokens
    ours, expected = ([entry.logprob for entry in each.logprobs] for each in (crowd[-1], alone))
    assert ours == (expected if backend == "cpu" else pytest.approx(expected, abs=1e-4))


@pytest.mark.parametrize("family", FAMILIES)
def test_dummy_weights_run(made, family):
    assert np.isfinite(score(load(made(family)[0], dummy_weight=True), PROMPT)).all()


def test_what_every_rank_keeps_whole_is_saved_once(made, monkeypatch):
    monkeypatch.setattr("stoker.engine.distributed.collectives.all_reduce", lambda _: None)
    config = read_config(made("qwen4_exp_text odd")[0])
    sizes = {"full": config.kv_layout.num_values, "states": config.kv_layout.state_values}
    for part, size in sizes.items():
        whole = np.arange(1, size + 1, dtype=np.int32)
        ranks = [getattr(KvExchange(config, Shard(rank, 2), 4), part) for rank in (0, 1)]
        sent = [each.all_heads(torch.tensor(each.own_heads(whole.tobytes()))) for each in ranks]
        assert (sum(sent).numpy() == whole).all()


def read(family, fields):
    return config_from(DEFAULTS | FAMILIES[family] | {"model_type": family} | fields, "the file")


def test_whatever_changes_the_kv_or_the_state_changes_the_fingerprint():
    changes = {
        "full_attention_interval": 2,
        "linear_conv_kernel_dim": 3,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 3,
        "output_gate_type": "silu",
        "num_experts_per_tok": 3,
        "norm_topk_prob": False,
        "shared_expert_intermediate_size": 8,
        "hc_count": 2,
        "hc_lowrank": 8,
        "indexer_budget": 64,
        "indexer_compress_ratio": 2,
        "ple_layer_ids": [2],
        "ple_conv_kernel_size": 2,
        "ngram_vocab_size_base": 200,
        "seed": 1,
        "eos_token_id": 3,
    }
    configs = [read("qwen4_exp_text", dict([each])) for each in [("note", 1), *changes.items()]]
    assert len({config.kv_fingerprint_extras() for config in configs}) == len(configs)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"full_attention_interval": 5}, "without a layer of full attention"),
        ({"layer_types": ["full_attention"]}, "1 entries for 4 layers"),
        ({"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ({"linear_num_value_heads": 4}, "4 value heads cannot be divided among 3"),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ({"indexer_budget": 30}, "not a multiple of indexer_compress_ratio"),
        ({"indexer_head_dim": 8}, "more channels than the indexer's heads have"),
        ({"ple_embed_dim": 130}, "4 n-gram heads cannot divide"),
        ({"eos_token_id": None}, "need an eos_token_id"),
        ({"output_gate_type": "relu"}, "output_gate_type"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(fields, words):
    with pytest.raises(StartupError, match=words):
        read("qwen4_exp_text", fields)


@pytest.mark.parametrize("name", ["full_attention", "indexed_attention", "qwen_sparse_attention"])
def test_indexed_attention_has_three_names(name):
    listed = read("qwen4_exp_text", {"layer_types": ["linear_attention"] * 3 + [name]})
    assert listed == read("qwen4_exp_text", {})


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_only_qwen4_may_have_another_gate_on_its_delta_nets(family):
    assert read(family, {"output_gate_type": "swish"}) == read(family, {})
    with pytest.raises(StartupError, match="output_gate_type"):
        read(family, {"output_gate_type": "sigmoid"})

"""Gemma 2, and each kind of Gemma 4, against transformers and from GGUF."""

import json
import random
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from stoker.engine.loading.checkpoints.opening import config_at
from stoker.engine.loading.fingerprint import make_kv_identity
from stoker.engine.loading.footprint import num_weights
from stoker.engine.loading.shard import WHOLE
from stoker.engine.models.registry import config_from, read_config
from stoker.engine.scheduler.cost import CostModel
from stoker.ipc.errors import StartupError
from stoker.ipc.sampling import Sampling
from stoker.ipc.settings import EngineSettings
from tests.support.checkpoints import DEFAULTS, FAMILIES, write_checkpoint
from tests.support.engine import generate, load, score
from tests.support.fake_model import engine_info
from tests.support.gemma_checkpoints import A4B, E2B, FULL, LARGE, ROPES, SLIDING
from tests.support.gguf_files import convert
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
SAMPLING = Sampling(seed=1, logprobs=0, prompt_logprobs=0)
REAL_HEADS = {"head_dim": 256, "global_head_dim": 512}
MODELS = {
    "gemma2": {"head_dim": 256, "num_hidden_layers": 3},
    "gemma4_text E2B": E2B,
    "gemma4_text A4B": A4B,
    "gemma4_text 31B": LARGE | REAL_HEADS,
    "gemma4_text odd": A4B
    | {"head_dim": 40, "global_head_dim": 24, "attention_bias": True, "top_k_experts": 3}
    | {"hidden_size_per_layer_input": 20, "moe_intermediate_size": 104},
}
BACKENDS = ["reference", "cpu"]
BLOCKS = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 32}  # of 32 weights

made = fixture_of(MODELS)


def fields_of(family="gemma4_text", **fields):
    return DEFAULTS | {"model_type": family} | FAMILIES[family] | fields


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_transformers(made, name, backend):
    folder, model = made(name)
    assert_matches(load(folder, backend, max_prefill_length=CHUNK), model, backend, PROMPT)


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["gemma2", "gemma4_text E2B", "gemma4_text A4B"])
def test_a_model_matches_transformers_when_sharded(made, monkeypatch, name, backend, size):
    folder, model = made(name)
    assert_matches(load_ranks(monkeypatch, folder, backend, size), model, backend, PROMPT)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "gemma4_text E2B", "gemma4_text A4B"])
def test_a_server_with_two_ranks_matches_transformers(made, name):
    folder, model = made(name)
    logprobs = score_on_two_ranks(folder, PROMPT, "--max-prefill-length", CHUNK)
    assert_within_bf16(errors(model, PROMPT, logprobs), model)


@pytest.mark.parametrize("name", MODELS)
def test_on_the_cpu_no_bit_depends_on_chunks_or_company(made, name):
    folder, request = made(name)[0], (PROMPT, 4, SAMPLING)
    (alone,) = generate(load(folder), [request])
    runner = load(folder, max_prefill_length=37)
    _, in_company = generate(runner, [(PROMPT[:90:-1], 9, SAMPLING), request])
    assert in_company == alone


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["gemma4_text E2B", "gemma4_text A4B"])
def test_a_reply_does_not_depend_on_the_cache_drafts_or_rows_without_logits(
    made, monkeypatch, name, backend
):
    """With so few tokens to choose from, many drafts are right and many are wrong."""
    monkeypatch.setattr(CostModel, "seconds", lambda _, work: 0.01 + 1e-5 * work.decode_row)
    folder, bias = made(name)[0], {2: 50.0, 7: 51.0, 8: 52.0}
    prompts = [[*PROMPT[:201], first, *[8, 8, 7] * 4] for first in (11, 12, 13)]
    requests = [(each, 24, Sampling(seed=1, logprobs=0, logit_bias=bias)) for each in prompts]
    *_, last = generate(load(folder, backend, max_prefill_length=29), requests)
    assert last.num_cached == 201
    assert last.num_drafted
    expected = score(load(folder, backend), prompts[-1] + last.tokens)[-24:]
    ours = [entry.logprob for entry in last.logprobs]
    assert ours == (expected if backend == "cpu" else pytest.approx(expected, abs=1e-4))


@pytest.mark.parametrize("name", ["gemma4_text E2B", "gemma4_text A4B"])
def test_the_folder_that_transformers_saves_is_the_same_model(made, tmp_path, name):
    """It has per_layer_config, and no keys or values in the layers that share them."""
    folder, model = made(name)
    model.save_pretrained(tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    assert "per_layer_config" in fields
    assert "global_head_dim" not in fields
    assert read_config(tmp_path) == read_config(folder)
    ours, original = (score(load(each, "reference"), PROMPT[:20]) for each in (tmp_path, folder))
    assert ours == original


@pytest.mark.parametrize(
    ("wrapper", "name"), [("gemma4", "gemma4_text E2B"), ("gemma4_unified", "gemma4_text 31B")]
)
def test_a_multimodal_model_runs_as_its_text_model(made, tmp_path, wrapper, name):
    folder, _ = made(name)
    text = json.loads((folder / "config.json").read_text())
    config = {
        "model_type": wrapper,
        "text_config": text,
        "audio_config": {"attention_logit_cap": 9},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = load_file(folder / "model.safetensors")
    weights = {name.replace("model.", "model.language_model.", 1): w for name, w in weights.items()}
    others = "model.audio_tower.layers.0.norm_out.weight", "model.vision_tower.std_scale"
    save_file(weights | {name: torch.ones(8) for name in others}, tmp_path / "model.safetensors")
    ours, original = (score(load(each, "reference"), PROMPT[:20]) for each in (tmp_path, folder))
    assert ours == original


@pytest.mark.parametrize("name", ["gemma2", "gemma4_text E2B", "gemma4_text A4B"])
def test_dummy_weights_run(made, name):
    logprobs = score(load(made(name)[0], "reference", dummy_weight=True), PROMPT[:20])
    assert np.isfinite(logprobs).all()
    assert len(set(logprobs)) > 15


def test_layers_that_share_kv_take_no_room_for_it():
    config = config_from(fields_of(**E2B), "")
    assert [spec.kv_source for spec in config.attentions] == [None, None, None, 2, 2, 1]
    assert config.kv_layout.num_values == 2 * (64 + 128 + 64)


def test_the_count_of_weights_is_that_of_transformers_and_the_keys_once_more(made):
    for name, keys in ("gemma4_text E2B", 0), ("gemma4_text A4B", 2 * 128 * 168):
        folder, model = made(name)
        stored = sum(each.numel() for each in model.parameters() if each.dim() > 1)
        assert num_weights(read_config(folder), WHOLE) == stored + keys


def test_whatever_changes_the_kv_changes_the_fingerprint(tmp_path):
    def fingerprint(fields):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        settings = EngineSettings(model_path=str(tmp_path), dummy_weight=True)
        return str(make_kv_identity(settings, engine_info()).fingerprint)

    changes = [
        {},
        {"global_head_dim": 64},
        {"attention_k_eq_v": True},
        {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        {"hidden_size_per_layer_input": 0},
        {"sliding_window": 76},
        {"rope_parameters": ROPES | {FULL: ROPES[FULL] | {"partial_rotary_factor": 0.5}}},
        {"rope_parameters": ROPES | {SLIDING: {"rope_theta": 2e4}}},
        E2B,
        E2B | {"num_kv_shared_layers": 2},
        LARGE,
        A4B,
        A4B | {"top_k_experts": 3},
    ]
    configs = [fields_of(**each) for each in changes]
    configs += [fields_of("gemma2", attn_logit_softcapping=cap) for cap in (None, 4, 5)]
    assert len(set(map(fingerprint, configs))) == len(configs)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"use_bidirectional_attention": "all"}, "bidirectional attention"),
        ({"attn_logit_softcapping": 50.0}, "soft cap on attention scores"),
        ({"final_logit_softcapping": -1.0}, "final_logit_softcapping"),
        ({"num_kv_shared_layers": 1}, "one type of layer stores none"),
        ({"num_kv_shared_layers": 9}, "one type of layer stores none"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size"),
        ({"per_layer_config": {"2": {"head_dim": 8}}}, "names layer 2 of 2"),
        (E2B | {"per_layer_config": {"1": {"head_dim": 8}}}, "differ in their heads"),
        (LARGE | {"num_global_key_value_heads": 4}, "6 heads cannot share 4"),
        ({"vocab_size_per_layer_input": 500}, "covers 500 of 515 tokens"),
        ({"enable_moe_block": True}, "experts need num_experts"),
        (A4B | {"top_k_experts": 7}, "cannot take 7 of 6"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, "belongs in rope_parameters"),
        ({"rope_parameters": {FULL: ROPES[FULL]}}, "no rope_theta under sliding_attention"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(fields, words):
    with pytest.raises(StartupError, match=words):
        config_from(fields_of(**fields), "the file")


@pytest.mark.parametrize(
    ("family", "fields"),
    [("gemma2", {"query_pre_attn_scalar": 32}), ("gemma4_text", E2B), ("gemma4_text", A4B)],
)
def test_a_gguf_file_scores_as_its_safetensors_do(tmp_path, family, fields):
    folder = write_checkpoint(tmp_path, family, **BLOCKS, **fields)
    path = convert(folder, tmp_path / "model.gguf", kind="BF16")
    assert config_at(path).kv_layout == read_config(folder).kv_layout
    ours, original = (score(load(each, "reference"), PROMPT[:90]) for each in (path, folder))
    assert ours == pytest.approx(original, abs=1e-4)


def test_a_gguf_file_may_keep_the_experts_gates_apart(tmp_path):
    folder, apart = write_checkpoint(tmp_path, "gemma4_text", **BLOCKS, **A4B), {}
    for layer in range(2):
        both = load_file(folder / "model.safetensors")[f"model.layers.{layer}.experts.gate_up_proj"]
        halves = [*np.split(both.float().numpy(), 2, axis=1), None]
        for name, half in zip(("gate", "up", "gate_up"), halves, strict=True):
            apart[f"blk.{layer}.ffn_{name}_exps.weight"] = half
    paths = [
        convert(folder, tmp_path / n, None, t, kind="Q8_0") for n, t in [("a", apart), ("b", {})]
    ]
    ours, fused = (score(load(path, "reference"), PROMPT[:20]) for path in paths)
    assert ours == fused


@pytest.mark.parametrize(
    ("keys", "tensors", "words"),
    [
        ({"attention.head_count_kv": [1, 1]}, {}, "2 values of gemma4.attention.head_count_kv"),
        ({"attention.sliding_window_pattern": [True, False]}, {}, "pattern of 2 layers for 6"),
        ({"attention.sliding_window_pattern": [False] + [True] * 5}, {}, "in its last layer"),
        ({"feed_forward_length": [64] * 5 + [96]}, {}, "MLPs that differ"),
        ({"attention.value_length_swa": 16}, {}, "values 16 wide"),
        ({"rope.dimension_count": 32}, {}, "dimension_count = 32"),
        ({"rope.dimension_count_swa": 16}, {}, "dimension_count_swa = 16"),
        ({"rope.scaling.factor": 2.0}, {}, "rope scaling"),
        ({}, {"rope_freqs.weight": np.full(64, 2, "f")}, "not that of a proportional rope"),
        ({}, {"rope_freqs.weight": None}, "lacks rope_freqs.weight"),
        ({}, {"blk.0.attn_v.weight": None}, "lacks blk.0.attn_v.weight"),
    ],
)
def test_a_gguf_file_that_cannot_be_honoured_is_refused(tmp_path, keys, tensors, words):
    folder = write_checkpoint(tmp_path, "gemma4_text", **BLOCKS, **E2B)
    metadata = {f"gemma4.{key}": value for key, value in keys.items()}
    with pytest.raises(StartupError, match=re.escape(words)):
        load(convert(folder, tmp_path / "a.gguf", metadata, tensors), "reference")

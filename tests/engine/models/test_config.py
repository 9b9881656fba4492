import numpy as np
import pytest
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from stoker.engine.models.common.rope import ORIGINAL
from stoker.engine.models.registry import FAMILIES, config_from
from stoker.ipc.errors import StartupError
from tests.support.checkpoints import DEFAULTS
from tests.support.qwen_checkpoints import QWEN4

SIZES = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def read(model_type, **fields):
    return config_from(DEFAULTS | {"model_type": model_type} | fields, "the file")


@pytest.mark.parametrize("model_type", FAMILIES)
def test_omitted_fields_take_the_defaults_of_transformers(model_type):
    given = {} if model_type.startswith("gemma") else SIZES
    if model_type == "qwen4_exp_text":  # whose indexer has no defaults
        given = given | {name: QWEN4[name] for name in QWEN4 if "indexer" in name}
        given |= {"indexer_head_dim": 256, "ple_layer_ids": [2], "eos_token_id": 2}
    whole = AutoConfig.for_model(model_type, **given).to_dict()
    assert config_from(given | {"model_type": model_type}, "") == config_from(whole, "")


@pytest.mark.parametrize(
    "scaling",
    [
        YARN,
        YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
        YARN | {"attention_factor": 1.5, "original_max_position_embeddings": 128},
        YARN | {"factor": None},
        {"type": "yarn", "factor": 2.0},
    ],
)
def test_yarn_turns_and_scales_as_in_transformers(scaling):
    fields = SIZES | {"max_position_embeddings": 131072, "rope_theta": 1e6, "rope_scaling": scaling}
    rope = config_from(fields | {"model_type": "llama"}, "").rope
    theirs = AutoConfig.for_model("llama", **fields | {"rope_scaling": dict(scaling)})
    frequencies, magnitude = ROPE_INIT_FUNCTIONS["yarn"](theirs)
    np.testing.assert_allclose(rope.frequencies(128), frequencies, rtol=1e-5)
    assert rope.magnitude == pytest.approx(magnitude)


def test_fields_that_a_family_does_not_have_change_nothing():
    assert read("llama", windows=[1], gate="gelu_tanh", sliding_window=9) == read("llama")


def test_yarn_lengthens_the_context():
    for stated, usable in [(32768, 131072), (200000, 200000)]:
        config = read("qwen2", max_position_embeddings=stated, rope_scaling=YARN)
        assert config.max_position_embeddings == usable


def test_factors_can_state_the_scaling_of_llama_3():
    expected = read("llama", rope_scaling={"rope_type": "llama3", "factor": 8}).rope.frequencies(64)
    factors = (read("llama").rope.frequencies(64) / expected).tolist()
    assert (min(factors), max(factors)) == pytest.approx((1, 8))
    rope = read("llama", rope_scaling={"rope_type": "factors", "factors": factors}).rope
    np.testing.assert_allclose(rope.frequencies(64), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("model_type", "fields", "windows"),
    [
        ("mistral", {}, (4096, 4096)),
        ("mistral", {"sliding_window": None}, ()),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, (None, 4096)),
        ("qwen2", {"sliding_window": 9, "max_window_layers": 0}, ()),
        ("qwen2", {"sliding_window": 9, "use_sliding_window": True}, ()),
        ("qwen3_moe", {"layer_types": ["sliding_attention"] * 2}, ()),
        (
            "qwen3_moe",
            {"use_sliding_window": True, "layer_types": ["full_attention"] * 2},
            (4096, 4096),
        ),
        ("gemma3_text", {"sliding_window": 9}, (9, 9)),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, (None, 4096)),
    ],
)
def test_windows_lie_where_the_family_puts_them(model_type, fields, windows):
    assert read(model_type, **fields).windows == windows


@pytest.mark.parametrize(
    ("model_type", "fields", "words"),
    [
        ("gemma", {}, "'gemma' in the file is not supported; Stoker runs llama, mistral"),
        ("qwen3_vl", {}, "qwen3_next, qwen3_5, qwen3_5_moe, qwen4_exp, gemma2, gemma3, gemma4, "),
        ("qwen3_5", {"text_config": "x"}, "text_config is not an object"),
        (["llama"], {}, "the architecture ['llama']"),
        ("gemma3", {"text_config": 3}, "cannot read the file"),
        ("gemma3", {"text_config": {"final_logit_softcapping": 30.0}}, "soft cap on logits"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "soft cap on attention scores"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional attention"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "the activation 'gelu'"),
        ("gemma3_text", {"sliding_window_pattern": 0}, "sliding_window_pattern"),
        ("gemma3_text", {"sliding_window": None}, "no sliding_window"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": {"type": "odd"}}}, "'odd' rope"),
        ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 8}}, "given as rope_type"),
        ("gemma3_text", {"rope_scaling": YARN | {"truncate": False}}, "truncate"),
        ("gemma3_text", {"rope_scaling": YARN, ORIGINAL: 64}, "among the rope's own fields"),
        ("gemma3", {"is_causal": False}, "not causal"),
        ("qwen3", {"is_causal": False}, "not causal"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ("llama", {"logit_scale": 0.0625}, "logit_scale = 0.0625"),
        ("llama", {"embedding_multiplier": 12}, "embedding_multiplier = 12"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved = True"),
        ("llama", {"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("llama", {"rope_scaling": YARN | {"beta_slow": 64}}, "beta_slow above"),
        ("llama", {"rope_scaling": {"type": "llama3", "low_freq_factor": 5}}, "low_freq_factor"),
        ("llama", {"rope_parameters": {"full_attention": {}}}, "this family has one rope"),
        ("llama", {"rope_scaling": {"factor": 4.0}}, "no rope_type"),
        ("llama", {"partial_rotary_factor": 0.5}, "only part of each head"),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "'longrope' rope scaling"),
        ("llama", {"rope_scaling": {"type": "factors", "factors": [1]}}, "1 rope factors"),
        ("llama", {"rope_scaling": YARN | {"original_max_position_embeddings": 0}}, "original_max"),
        ("llama", {"rope_scaling": YARN | {"factor": 1e308}}, "cannot read the file"),
        ("llama", {"rope_scaling": YARN | {"mscale": -9.0}}, "mscale"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("mistral", {"layer_types": ["full_attention"]}, "1 entries for 2 layers"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "'linear_attention'"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "no sliding_window"),
        ("qwen3_moe", {"num_experts": 4}, "cannot take 8 of 4 experts"),
    ],
)
def test_what_cannot_be_honoured_is_refused(model_type, fields, words):
    with pytest.raises(StartupError) as caught:
        read(model_type, **fields)
    assert words in str(caught.value)

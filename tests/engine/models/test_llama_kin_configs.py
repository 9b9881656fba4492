"""How the configs of gpt-oss, Ministral 3, GLM, Phi-3, SmolLM3 and Mixtral are read."""

import json

import pytest
from transformers import AutoConfig

from stoker.engine.loading.checkpoints.opening import declared_checkpoint
from stoker.engine.loading.fingerprint import make_kv_identity
from stoker.engine.loading.footprint import num_weights, weight_bytes
from stoker.engine.loading.shard import WHOLE
from stoker.engine.models.common.rope import ORIGINAL
from stoker.engine.models.registry import config_from
from stoker.ipc.errors import StartupError
from stoker.ipc.settings import EngineSettings
from tests.support.checkpoints import DEFAULTS
from tests.support.fake_model import engine_info
from tests.support.llama_kin import FAMILIES, GPT_OSS_YARN, MINISTRAL_YARN, long_rope

SIZE_NAMES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
LONG_ROPE = {"rope_scaling": long_rope(32), ORIGINAL: 512}
MISTRAL3 = {"model_type": "mistral3", "multimodal_projector_bias": False, "spatial_merge_size": 2}
GLM = {"head_dim": 128, "attention_bias": True, "partial_rotary_factor": 0.5, "rope_scaling": None}
GLM |= {"n_group": 1, "topk_group": 1, "n_shared_experts": 1, "num_nextn_predict_layers": 1}
PHI = {"embd_pdrop": 0.0, "resid_pdrop": 0.0, "attention_bias": False, "sliding_window": 262144}
PHI |= {"max_position_embeddings": 131072, ORIGINAL: 4096, "rope_scaling": long_rope(48)}


def sized(model_type, *sizes, **fields):
    return {"model_type": model_type} | dict(zip(SIZE_NAMES.split(), sizes, strict=True)) | fields


GPT_OSS_20B = sized("gpt_oss", 201088, 2880, 2880, 24, 64, num_local_experts=32) | {
    "experts_per_token": 4,
    "initial_context_length": 4096,
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
    "rope_scaling": GPT_OSS_YARN,
    "router_aux_loss_coef": 0.9,
    "swiglu_limit": 7.0,
}
MINISTRAL_3B = sized("ministral3", 131072, 3072, 9216, 26, 32, tie_word_embeddings=True)
MISTRAL_SMALL = sized("mistral", 131072, 5120, 32768, 40, 32, head_dim=128, sliding_window=None)
GLM_355B = {"moe_intermediate_size": 1536, "n_routed_experts": 160, "first_k_dense_replace": 3}
GLM_355B |= {"routed_scaling_factor": 2.5, "use_qk_norm": True}
PHI_4_MINI = {"num_key_value_heads": 8, "partial_rotary_factor": 0.75, "tie_word_embeddings": True}
PHI_4_MINI |= {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False}
SMOLLM3 = {"no_rope_layers": [1, 1, 1, 0] * 9, "no_rope_layer_interval": 4, "max_window_layers": 28}
PUBLISHED = [  # with the billions of weights in each one's text model, less any draft layer
    (GPT_OSS_20B, 20.9),
    (GPT_OSS_20B | {"num_hidden_layers": 36, "num_local_experts": 128}, 116.8),
    (MISTRAL3 | {"text_config": MINISTRAL_3B}, 3.4),
    (MISTRAL3 | {"text_config": MISTRAL_SMALL}, 23.6),
    (sized("glm4_moe", 151552, 4096, 10944, 46, 96, **GLM), 106.9),
    (sized("glm4_moe", 151552, 5120, 12288, 92, 96, **GLM, **GLM_355B), 352.8),
    (sized("phi3", 32064, 3072, 8192, 32, 32, **PHI), 3.8),
    (sized("phi3", 200064, 3072, 8192, 32, 24, **PHI, **PHI_4_MINI), 3.8),
    (sized("smollm3", 128256, 2048, 11008, 36, 16, **SMOLLM3), 3.1),
    (sized("mixtral", 32000, 4096, 14336, 32, 32, router_jitter_noise=0.0), 46.7),
]


def tiny(family, fields):
    return DEFAULTS | {"model_type": family} | FAMILIES.get(family, {}) | fields


@pytest.mark.parametrize(("fields", "billions"), PUBLISHED)
def test_a_real_sized_model_is_read_and_its_weights_are_counted(fields, billions):
    assert round(num_weights(config_from(fields, ""), WHOLE) / 1e9, 1) == billions


def test_gpt_oss_20b_takes_the_size_of_its_files(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT_OSS_20B))
    config = config_from(GPT_OSS_20B, "")
    size = weight_bytes(config, WHOLE, list(declared_checkpoint(tmp_path).quantized.values()), 2)
    assert round(size / 2**30, 1) == 12.8


@pytest.mark.parametrize("family", [*FAMILIES, "mistral3"])
def test_the_default_config_of_transformers_is_read(family):
    theirs = AutoConfig.for_model(family)
    config = config_from(theirs.to_dict(), "")
    assert config.max_position_embeddings == theirs.get_text_config().max_position_embeddings


@pytest.mark.parametrize("family", FAMILIES)
def test_added_scaling_keeps_the_theta_that_transformers_5_wrote(family):
    fields = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 5e6}}
    fields["rope_scaling"] = {"type": "linear", "factor": 2.0}
    assert config_from(tiny(family, fields), "").rope.rope_theta == 5e6


def test_a_window_that_a_phi_never_reaches_is_none():
    windows = [config_from(tiny("phi3", {"sliding_window": n}), "").windows for n in (2047, 2048)]
    assert windows == [(2047, 2047), ()]


def test_a_phi_says_how_to_get_its_whole_context(caplog):
    config = config_from(tiny("phi3", LONG_ROPE | {"max_position_embeddings": 7000}), "")
    assert config.for_context(None).max_position_embeddings == 512
    assert "--max-seq-len-override 7000" in caplog.text


@pytest.mark.parametrize(
    ("family", "fields", "words"),
    [
        ("gpt_oss", {"swiglu_limit": 10.0}, "swiglu_limit other than 7.0"),
        ("gpt_oss", {"num_experts_per_tok": 7}, "cannot take 7 of 6 experts"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "'mistral4'"),
        ("ministral3", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, f"no {ORIGINAL}"),
        ("glm4_moe", {"n_group": 3, "topk_group": 2}, "2 of 3 groups of experts (n_group)"),
        ("phi3", {"rope_scaling": long_rope(8)}, "8 rope factors"),
        ("phi3", {"rope_scaling": long_rope(32) | {"long_factor": [1]}}, "differ in length"),
        ("phi3", {"rope_scaling": long_rope(32) | {"long_mscale": 1.2}}, "'long_mscale'"),
        ("smollm3", {"no_rope_layers": [1]}, "1 entries for 2 layers"),
        ("smollm3", {"mlp_bias": True}, "mlp_bias"),
    ],
)
def test_what_cannot_be_honoured_is_refused(family, fields, words):
    whole = {"model_type": family, "text_config": MINISTRAL_3B} | fields
    with pytest.raises(StartupError) as caught:
        config_from(tiny(family, fields) if family in FAMILIES else whole, "the file")
    assert words in str(caught.value)


def test_whatever_changes_the_kv_changes_the_fingerprint(tmp_path):
    def fingerprint(family, fields, **settings):
        (tmp_path / "config.json").write_text(json.dumps(tiny(family, fields)))
        engine = EngineSettings(model_path=str(tmp_path), dummy_weight=True, **settings)
        return str(make_kv_identity(engine, engine_info()).fingerprint)

    glm = {"use_qk_norm": False, "first_k_dense_replace": 0, "routed_scaling_factor": 1.0}
    glm |= {"n_shared_experts": 2, "norm_topk_prob": False, "partial_rotary_factor": 0.25}
    changes = {
        "gpt_oss": {"num_experts_per_tok": 2, "sliding_window": 76},
        "ministral3": {"rope_parameters": MINISTRAL_YARN | {"llama_4_scaling_beta": 0.2}},
        "glm4_moe": glm | {"num_experts_per_tok": 3},
        "phi3": {"sliding_window": 75, "partial_rotary_factor": 0.5},
        "smollm3": {"no_rope_layers": [0, 1]},
        "mixtral": {"num_experts_per_tok": 3, "sliding_window": 75},
    }
    found = [fingerprint(family, {}) for family in changes]
    found += [fingerprint(f, {name: own[name]}) for f, own in changes.items() for name in own]
    found += [fingerprint("phi3", LONG_ROPE, max_seq_len_override=n) for n in (512, 513)]
    found += [fingerprint("phi3", LONG_ROPE | {"max_position_embeddings": 4096})]
    assert len(set(found)) == len(found)
    assert fingerprint("phi3", LONG_ROPE) in found

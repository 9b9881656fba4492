"""A folder gives the logprobs that transformers gives, or is refused with the cause."""

import random
import re

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from stoker.engine.loading.checkpoints.safetensors import Safetensors
from stoker.engine.loading.checkpoints.tying import vocabulary_names
from stoker.engine.models.registry import FAMILIES, config_from, read_config
from stoker.ipc.errors import StartupError
from tests.support.engine import load, score
from tests.support.folders import EMBEDDING, HEAD, Folder
from tests.support.mutations import seeds
from tests.support.ranks import load_ranks

TOKENS = random.Random(0).choices(range(64), k=40)
ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0} | ORIGINAL
SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "default", "type": "default", "mrope_section": [2, 3, 3]},
    {"rope_type": "linear", "factor": 8.0},
    LLAMA3,
    LLAMA3 | ORIGINAL,
    YARN,
    YARN | {"attn_factor": 0.878, "finetuned": True},
    YARN | {"attention_factor": 0.9, "beta_fast": 4.0},
    YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
]
UNBIASED = ("mistral", "qwen2", "ministral3", "phi3", "mixtral")  # whatever their configs say
NOTES = [  # of published folders
    {"unsloth_fixed": True, "unsloth_version": "2025.6.1", "pad_token_id": 3},
    {"_name_or_path": "a/b", "_attn_implementation_autoset": True, "use_cache": False},
    {"is_llama_config": True, "rope_interleaved": False, "pretraining_tp": 2},
    {"transformers.js_config": {"kv_cache_dtype": {"fp16": "float16"}}},
    {"time_step_limit": [0.0, float("inf")], "best_loss": float("nan")},
    {"auto_map": {"AutoModel": "modeling.Model"}, "gradient_checkpointing": True},
    {"attention_dropout": 0.1, "initializer_range": 0.04, "router_aux_loss_coef": 0.001},
    {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0},
    {"dual_chunk_attention_config": {"chunk_size": 262144, "local_size": 8192}},
    {"cache_implementation": "hybrid", "attn_logit_softcapping": None, "is_causal": True},
    {"ffn_dim_multiplier": 1.3, "scale_attn_weights": True, "logit_scale": 1.0},
    {"quantization_config": None, "partial_rotary_factor": 1.0, "use_mrope": False},
]


def expected(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor(TOKENS)
    with torch.inference_mode():
        logits = model(ids[None], use_cache=False).logits
    return logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0].numpy()


def ours(folder):
    return np.array(score(load(folder, "reference", num_tokens=64), TOKENS))


def vary_rope(rng, folder):
    scaling, theta = rng.choice(SCALINGS), rng.choice([1e4, 500000, 1e6])
    folder.without("rope_theta")
    if "global_head_dim" in folder.config:  # Gemma 4 has only this spelling
        ropes = folder.config["rope_parameters"]
        ropes[rng.choice(list(ropes))] = scaling | {"rope_theta": theta}
        return
    folder.without("rope_scaling", "rope_parameters")
    if folder.config["model_type"] == "phi3":  # transformers allows it no other scaling
        scaling = {"rope_type": "default", "partial_rotary_factor": rng.choice([0.5, 1.0])}
    if folder.config["model_type"] == "ministral3":
        scaling = scaling | {"llama_4_scaling_beta": 0.2, "original_max_position_embeddings": 32}
    if folder.config["model_type"] != "gemma3_text":
        if rng.random() < 0.3:
            scaling = {"type" if key == "rope_type" else key: scaling[key] for key in scaling}
        extra = [{}, {"original_max_position_embeddings": 32}]
    else:
        extra = [{}, {"rope_local_base_freq": 300.0}]
        if rng.random() < 0.4:
            parameters = {"full_attention": scaling, "sliding_attention": rng.choice(SCALINGS)}
            folder.stating(rope_parameters=parameters, **rng.choice(extra))
            return
    spellings = [
        {"rope_scaling": scaling},
        {"rope_scaling": scaling, "rope_theta": theta},
        {"rope_parameters": scaling | {"rope_theta": theta}, "rope_scaling": None},
        {"rope_parameters": scaling | {"rope_theta": theta}, "rope_theta": 2e4},
    ]
    folder.stating(**rng.choice(spellings) | rng.choice(extra))


def vary_windows(rng, folder):
    family = folder.config["model_type"]
    if "linear_num_key_heads" in folder.config:
        folder.stating(layer_types=rng.choice([None, ["linear_attention", "full_attention"]]))
        return
    if "global_head_dim" in folder.config:  # a layer's type decides its tensors' shapes
        types = [None, ["sliding_attention"] * 2, ["sliding_attention", "full_attention"]]
        folder.stating(sliding_window=9, layer_types=rng.choice(types))
        return
    has_window = family.startswith(("gemma", "gpt_oss")) or rng.random() < 0.7
    folder.stating(sliding_window=9 if has_window or "qwen" in family else None)
    folder.stating(use_sliding_window=has_window, max_window_layers=rng.randrange(3))
    # transformers fails on a Mistral that lists its layers' types and has no window.
    if rng.random() < 0.6 and (has_window or family != "mistral"):
        types = ["full_attention", "sliding_attention"][: 1 + has_window]
        folder.stating(layer_types=rng.choices(types, k=2))


def vary_head(rng, folder):
    weights, stored = folder.weights, rng.choice(["embedding", "head", "equal", "both", "untied"])
    folder.stating(tie_word_embeddings=stored != "untied").storing(HEAD, 64, 32)
    if stored == "equal":
        weights[HEAD] = weights[EMBEDDING].float()
    elif stored in ("embedding", "head"):
        del weights[HEAD if stored == "embedding" else EMBEDDING]


def vary_leftovers(rng, folder):
    if folder.config["model_type"] in UNBIASED:
        folder.stating(attention_bias=rng.random() < 0.5, mlp_bias=rng.random() < 0.5)
    sizes = {name: size for name, size in folder.config.items() if name.endswith("_size")}
    for notes in rng.sample(NOTES, 4):
        folder.stating(**notes | sizes)
    folder.weights["model.layers.1.mlp.down_proj.bias"] = torch.zeros(32)
    folder.storing("model.layers.0.self_attn.rotary_emb.inv_freq", 8)
    folder.storing(rng.choice(["v_head.summary.weight", "model.layers.2.eh_proj.weight"]), 1, 32)


@seeds(6, 100)
@pytest.mark.parametrize("family", FAMILIES)
def test_an_ordinary_folder_gives_the_logprobs_of_transformers(tmp_path, family, seed):
    rng = random.Random(f"{family} {seed}")
    biased = family not in UNBIASED and rng.random() < 0.3
    folder = Folder(tmp_path, family, attention_bias=biased)
    for vary in (vary_rope, vary_windows, vary_head, vary_leftovers):
        vary(rng, folder)
    path = folder.save()
    assert np.abs(ours(path) - expected(path)).max() < 1e-3, folder.config


@pytest.mark.parametrize("head", ["none", "language_model.lm_head.weight"])
def test_a_multimodal_gemma_is_tied_by_its_outer_config(tmp_path, head):
    folder = Folder(tmp_path, "gemma3_text")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    text = folder.config | {"tie_word_embeddings": False}
    folder.config = {"model_type": "gemma3", "text_config": text, "vision_config": vision}
    folder.weights = {f"language_model.{name}": each for name, each in folder.weights.items()}
    path = folder.stating(mm_tokens_per_image=4).storing(head, 64, 32).save()
    assert np.abs(ours(path) - expected(path)).max() < 1e-3


def test_a_head_that_differs_in_one_row_is_used_by_every_rank(tmp_path, monkeypatch):
    folder = Folder(tmp_path, tie_word_embeddings=True, vocab_size=1500, intermediate_size=64)
    folder.weights[HEAD] = folder.weights[EMBEDDING].clone()
    path = folder.save()
    assert vocabulary_names(read_config(path), Safetensors(path), EMBEDDING, HEAD) == (EMBEDDING,)
    folder.weights[HEAD][-1] *= 30
    logprobs = score(load_ranks(monkeypatch, folder.save(), "reference", 2), TOKENS)
    assert np.abs(logprobs - expected(path)).max() < 1e-3


def test_yarn_added_to_a_config_of_transformers_5_keeps_its_theta(tmp_path):
    folder = Folder(tmp_path, "qwen2", rope_theta=1e6, rope_scaling=YARN)
    meant = expected(folder.save())
    folder.without("rope_theta").stating(
        rope_parameters={"rope_type": "default", "rope_theta": 1e6}
    )
    assert np.abs(ours(folder.save()) - meant).max() < 1e-3


@pytest.mark.parametrize(
    ("family", "fields", "name", "shape"),
    [
        ("llama", {}, "model.layers.1.self_attn.q_proj.bias", (64,)),
        ("llama", {}, "model.layers.0.self_attn.q_norm.weight", (16,)),
        ("llama", {}, "model.layers.0.mlp.up_proj.weight_scale", (1,)),
        ("llama", {}, "lm_head.bias", (64,)),
        ("mistral", {"attention_bias": True}, "model.layers.0.self_attn.k_proj.bias", (32,)),
        ("qwen3_moe", {}, "model.layers.0.mlp.shared_expert.up_proj.weight", (32, 32)),
        ("gemma3_text", {}, "model.layers.1.self_attn.sinks", (4,)),
    ],
)
def test_a_stored_tensor_that_the_model_has_no_place_for_is_refused(
    tmp_path, family, fields, name, shape
):
    path = Folder(tmp_path, family).stating(**fields).storing(name, *shape).save()
    with pytest.raises(StartupError, match=re.escape(f"the weights hold {name},")):
        ours(path)


# Of the fields that transformers asks for, those that decide no logit of a text.
BYSTANDERS = re.compile(
    r"_.*|.*_token_id|.*_plan|output_.*|.*dropout|router_aux_loss_coef|initializer_range"
    "|architectures|auto_map|attribute_map|base_config_key|sub_configs.*|transformers_version"
    "|dtype|return_dict|use_cache|id2label|label2id|num_labels|problem_type|name_or_path"
    "|chunk_size_feed_forward|gradient_checkpointing|pretraining_tp|fusion_config"
    "|default_theta|default_rope_type|ignore_keys_at_rope_validation|is_heterogeneous"
    "|number_of_conv_states|serialize_explicit_per_layer_config"
    "|resid_pdrop|router_jitter_noise"  # of training
    "|vision_.*|decoder|generator|text_config"  # asked of any config, in case it has such parts
    "|make_ngram_vocab_size_divisible_by|text_encoder"  # padding, and another such part
    "|transformers_weights"  # which names the files: see hub/files.py
    "|quantization_config"  # which says how they are read: see checkpoints/quantized/methods.py
)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_field_that_transformers_asks_for_is_overlooked(tmp_path, monkeypatch, family):
    """When a new release of transformers reads another field, this names it."""
    folder, asked = Folder(tmp_path, family), set()
    config = AutoConfig.from_pretrained(folder.save())
    plain = PreTrainedConfig.__getattribute__

    def spy(config, name):
        asked.add(name)
        return plain(config, name)

    with monkeypatch.context() as patch:
        patch.setattr(PreTrainedConfig, "__getattribute__", spy)
        AutoModelForCausalLM.from_config(config)(torch.tensor([TOKENS]))
    assert {"hidden_size", "rope_parameters", "is_causal"} <= asked
    if family in ("llama", "glm4_moe"):  # only its cache asks, and the forward pass has no window
        asked -= {"sliding_window", "layer_types"}

    def is_overlooked(name):
        try:
            return all(config_from(folder.config | {name: odd}, "") for odd in (["odd"], False))
        except StartupError:
            return False

    fields = {name for name in asked if not callable(getattr(type(config), name, None))}
    assert not [name for name in fields if not BYSTANDERS.fullmatch(name) and is_overlooked(name)]

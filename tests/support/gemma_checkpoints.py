"""The tensors of tiny Gemma 2 and Gemma 4 checkpoints, and how llama.cpp converts the latter."""

import numpy as np

SLIDING, FULL = "sliding_attention", "full_attention"
SHARED = {"hidden_size": 168, "sliding_window": 75, "tie_word_embeddings": True}
ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
GEMMA4 = SHARED | {
    "global_head_dim": 128,
    "rope_parameters": ROPES,
    "final_logit_softcapping": 8.0,
    "num_kv_shared_layers": 0,
}
FAMILIES = {  # the caps are low enough to matter
    "gemma2": SHARED
    | {"query_pre_attn_scalar": 96, "attn_logit_softcapping": 4.0, "final_logit_softcapping": 8.0},
    "gemma4_text": GEMMA4 | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 515},
    "gemma4_unified_text": GEMMA4,
}
# What sets the published sizes of Gemma 4 apart.
E2B = {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "num_key_value_heads": 1,
}
LARGE = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
A4B = LARGE | {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 96,
}


def values(config, name, noise):
    if config["model_type"] == "gemma2" and "norm" in name:
        return 0.2 * noise  # it stores a norm's weights less 1
    if "k_norm" in name:  # Gemma 4 does not scale its scores, but has learnt small keys
        return (1.5 + 0.3 * noise) / len(noise) ** 0.5
    if "layer_scalar" in name:
        return 0.7 + 0.1 * noise
    if "router.proj" in name:  # the router divides by √hidden
        return 1.5 * noise
    return 1 + 0.2 * noise if noise.dim() == 1 else 1.5 * noise / noise.shape[-1] ** 0.5


def outer(config):
    if not (width := config.get("hidden_size_per_layer_input")):
        return {}
    whole = config["num_hidden_layers"] * width
    return {
        "model.embed_tokens_per_layer.weight": (config["vocab_size_per_layer_input"], whole),
        "model.per_layer_model_projection.weight": (whole, config["hidden_size"]),
        "model.per_layer_projection_norm.weight": (width,),
    }


def block(config, layer):
    hidden, width = config["hidden_size"], config["intermediate_size"]
    is_shared = layer >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)
    width *= 2 if is_shared and config.get("use_double_wide_mlp") else 1
    norms = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
    shapes = {f"{norm}_layernorm.weight": (hidden,) for norm in norms}
    shapes |= {f"mlp.{name}_proj.weight": (width, hidden) for name in ("gate", "up")}
    shapes["mlp.down_proj.weight"] = (hidden, width)
    shapes |= {f"self_attn.{name}": each for name, each in _attention(config, layer).items()}
    if config["model_type"] != "gemma2":
        shapes["layer_scalar"] = (1,)
    if width := config.get("hidden_size_per_layer_input"):
        shapes["per_layer_input_gate.weight"] = (width, hidden)
        shapes["per_layer_projection.weight"] = (hidden, width)
        shapes["post_per_layer_input_norm.weight"] = (hidden,)
    if config.get("enable_moe_block"):
        count, width = config["num_experts"], config["moe_intermediate_size"]
        norms = ["pre_feedforward_layernorm_2", *(f"post_feedforward_layernorm_{n}" for n in "12")]
        shapes |= {f"{norm}.weight": (hidden,) for norm in norms}
        shapes |= {"router.proj.weight": (count, hidden), "router.scale": (hidden,)}
        shapes["router.per_expert_scale"] = (count,)
        shapes["experts.gate_up_proj"] = (count, 2 * width, hidden)
        shapes["experts.down_proj"] = (count, hidden, width)
    return shapes


def _attention(config, layer):
    """As published, a layer that shares KV still stores its own projections."""
    is_gemma4, hidden = config["model_type"] != "gemma2", config["hidden_size"]
    is_wide = is_gemma4 and not _slides(config)[layer]
    dim = config["global_head_dim" if is_wide else "head_dim"]
    q, kv = config["num_attention_heads"] * dim, _kv_heads(config, is_wide) * dim
    projections = {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}
    if is_wide and config.get("attention_k_eq_v"):
        del projections["v"]
    shapes = {f"{letter}_proj.weight": shape for letter, shape in projections.items()}
    if config["attention_bias"]:
        shapes |= {f"{letter}_proj.bias": shape[:1] for letter, shape in projections.items()}
    return shapes | ({"q_norm.weight": (dim,), "k_norm.weight": (dim,)} if is_gemma4 else {})


def _slides(config):
    types = config.get("layer_types") or [SLIDING] * (config["num_hidden_layers"] - 1) + [FULL]
    return [each == SLIDING for each in types]


def _kv_heads(config, is_wide):
    has_own = is_wide and config.get("attention_k_eq_v")
    return config["num_global_key_value_heads" if has_own else "num_key_value_heads"]


def gguf_keys(config):
    """Beyond those that all families have."""
    keys = {"final_logit_softcapping": config["final_logit_softcapping"]}
    if config["model_type"] == "gemma2":
        return keys | {"attn_logit_softcapping": config["attn_logit_softcapping"]}
    slides, shared = _slides(config), config["num_kv_shared_layers"]
    if config.get("use_double_wide_mlp"):
        width = config["intermediate_size"]
        keys["feed_forward_length"] = [width] * (len(slides) - shared) + [2 * width] * shared
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: config["global_head_dim"], f"{key}_swa": config["head_dim"]}
    return keys | {
        "attention.sliding_window_pattern": slides,
        "attention.head_count_kv": [_kv_heads(config, not each) for each in slides],
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input", 0),
        "expert_used_count": config.get("top_k_experts"),
        "rope.freq_base": ROPES[FULL]["rope_theta"],
        "rope.freq_base_swa": ROPES[SLIDING]["rope_theta"],
    }


def gguf_tensors(config, weights):
    """Takes out of `weights` those that the gguf library has no names for."""
    if config["model_type"] == "gemma2":
        return {}
    pairs = config["global_head_dim"] // 2
    tensors = {"rope_freqs.weight": np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype("f")}
    names = {
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
    }
    for layer in range(config["num_hidden_layers"]):
        for name, stored in names.items():
            if (weight := weights.pop(f"model.layers.{layer}.{name}", None)) is not None:
                tensors[f"blk.{layer}.{stored}"] = weight.float().numpy()
    return tensors

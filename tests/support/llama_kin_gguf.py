"""What llama.cpp's converter does for the families of `llama_kin`, beyond what it does for all."""

import math

import numpy as np

ARCHITECTURES = {
    "gpt_oss": "gpt-oss",
    "ministral3": "mistral3",
    "glm4_moe": "glm4moe",
    "mixtral": "llama",
}
ORIGINAL = "original_max_position_embeddings"
KEYS = {  # by config.json's names, in the rope or around it
    "num_local_experts": "expert_count",
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "routed_scaling_factor": "expert_weights_scale",
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    ORIGINAL: "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}
RENAMED = {
    "block_sparse_moe": "mlp",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
    "sinks": "sinks.weight",
    "correction_bias": "correction.bias",
}


def gguf_keys(config):
    fields = config | _rope(config)
    keys = {key: fields[field] for field, key in KEYS.items() if field in fields}
    keys["rope.dimension_count"] = int(config["head_dim"] * fields.get("partial_rotary_factor", 1))
    if config["model_type"] == "glm4_moe":
        keys |= {"expert_gating_func": 2, "expert_weights_norm": fields.get("norm_topk_prob", True)}
    if "long_factor" in fields:
        stretch = config["max_position_embeddings"] / config[ORIGINAL]
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(stretch, config[ORIGINAL]))
    return keys


def gguf_tensors(config, weights):
    """Renames `weights` to what the gguf library knows, or takes them out to return them."""
    rope, tensors = _rope(config), {}
    if "long_factor" in rope:
        for each in ("short", "long"):
            tensors[f"rope_factors_{each}.weight"] = np.array(rope[f"{each}_factor"], "f")
    for name in list(weights):
        weight = weights.pop(name)
        if ".experts.gate_up_proj" in name or ".experts.down_proj" in name:
            tensors |= _apart(name, weight.float().numpy())
            continue
        if "post_attention" in name and config["model_type"] in ("gpt_oss", "glm4_moe"):
            tensors[f"blk.{name.split('.')[2]}.post_attention_norm.weight"] = weight.float().numpy()
            continue
        for old, new in RENAMED.items():
            name = name.replace(old, new)
        weights[name] = weight
    return tensors


def _rope(config):
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def _apart(name, values):
    """One of gpt-oss's stacks, as a tensor of [experts, outputs(, inputs)] for each projection."""
    suffix, values = ("bias", values) if values.ndim == 2 else ("weight", values.swapaxes(1, 2))
    parts = {"gate": values[:, ::2], "up": values[:, 1::2]} if "gate" in name else {"down": values}
    layer = name.split(".")[2]
    return {f"blk.{layer}.ffn_{part}_exps.{suffix}": each.copy() for part, each in parts.items()}

"""The configs and tensors of the Qwen models that have gated delta nets."""

import torch

HYBRID = {
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 104,
    "shared_expert_intermediate_size": 136,
}
FAMILIES = {
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS,
    "qwen3_next": HYBRID | EXPERTS,
}


def block(config, layer):
    hidden = config["hidden_size"]
    shapes = {f"{norm}_layernorm.weight": (hidden,) for norm in ("input", "post_attention")}
    types, interval = config.get("layer_types"), config["full_attention_interval"]
    is_linear = types[layer] == "linear_attention" if types else (layer + 1) % interval
    shapes |= _under("linear_attn", _delta(config)) if is_linear else _attention(config)
    return shapes | _under("mlp", _mlps(config, layer))


def values(name, noise):
    """Norms are stored less 1, but for a delta net's. Some of its heads forget slowly."""
    if name.endswith("linear_attn.norm.weight"):
        return 1 + 0.2 * noise
    if name.endswith("A_log"):
        return noise + torch.linspace(-5, 0, len(noise))
    return 0.2 * noise if "norm" in name else 1.5 * noise / noise.shape[-1] ** 0.5


def _delta(config):
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = heads * config["linear_value_head_dim"]
    if config["model_type"] == "qwen3_next":
        inputs = {"qkvz": 2 * keys + 2 * values, "ba": 2 * heads}
    else:
        inputs = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    return {f"in_proj_{name}.weight": (rows, hidden) for name, rows in inputs.items()} | {
        "conv1d.weight": (2 * keys + values, 1, config["linear_conv_kernel_dim"]),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (config["linear_value_head_dim"],),
        "out_proj.weight": (hidden, values),
    }


def _attention(config):
    hidden, dim = config["hidden_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    shapes = {"q_norm.weight": (dim,), "k_norm.weight": (dim,)}
    projections = {"q": (2 * q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}
    for letter, shape in projections.items():
        shapes[f"{letter}_proj.weight"] = shape
        if config["attention_bias"]:
            shapes[f"{letter}_proj.bias"] = shape[:1]
    return _under("self_attn", shapes)


def _mlps(config, layer):
    hidden, count, family = config["hidden_size"], config.get("num_experts"), config["model_type"]
    if not count or (family == "qwen3_next" and layer in config.get("mlp_only_layers", [])):
        return _mlp(hidden, config["intermediate_size"])
    shapes = {"gate.weight": (count, hidden), "shared_expert_gate.weight": (1, hidden)}
    shapes |= _under("shared_expert", _mlp(hidden, config["shared_expert_intermediate_size"]))
    width = config["moe_intermediate_size"]
    if family != "qwen3_next":
        shapes["experts.gate_up_proj"] = count, 2 * width, hidden
        return shapes | {"experts.down_proj": (count, hidden, width)}
    for expert in range(count):
        shapes |= _under(f"experts.{expert}", _mlp(hidden, width))
    return shapes


def _mlp(hidden, width):
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return {f"{name}_proj.weight": shape for name, shape in shapes.items()}


def _under(module, shapes):
    return {f"{module}.{name}": shape for name, shape in shapes.items()}

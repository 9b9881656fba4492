"""The configs and tensors of the Qwen models that have gated delta nets."""

from math import isqrt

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
QWEN4 = {
    "partial_rotary_factor": 0.25,
    "output_gate_type": "sigmoid",
    "hc_count": 4,
    "hc_lowrank": 32,
    "indexer_n_heads": 16,  # so that no two groups both score zero
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1],
    "ple_embed_dim": 128,
    "ngram_size": 3,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 4,
    "eos_token_id": 2,
}
FAMILIES = {
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS,
    "qwen3_next": HYBRID | EXPERTS,
    "qwen4_exp_text": HYBRID | EXPERTS | QWEN4,
}


def block(config, layer):
    hidden = config["hidden_size"]
    shapes = {f"{norm}_layernorm.weight": (hidden,) for norm in ("input", "post_attention")}
    if "hc_count" in config:
        shapes = _connections(config) | _under("ple", _ngrams(config, layer))
    types, interval = config.get("layer_types"), config["full_attention_interval"]
    is_linear = types[layer] == "linear_attention" if types else (layer + 1) % interval
    shapes |= _under("linear_attn", _delta(config)) if is_linear else _attention(config)
    return shapes | _under("mlp", _mlps(config, layer))


def last(config):
    """What takes the last norm's place, if anything does."""
    return "hc_count" in config and _under("model.hyper_connection_mixer", _stream_mixer(config))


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
    if dim_of_index := config.get("indexer_head_dim"):
        rows = (config["indexer_n_heads"] + 1) * dim_of_index
        shapes["indexer.index_qk_proj.weight"] = rows, hidden
        shapes |= {f"indexer.{letter}_layernorm.weight": (dim_of_index,) for letter in "qk"}
    projections = {"q": (2 * q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}
    for letter, shape in projections.items():
        shapes[f"{letter}_proj.weight"] = shape
        if config["attention_bias"]:
            shapes[f"{letter}_proj.bias"] = shape[:1]
    return _under("self_attn", shapes)


def _stream_mixer(config):
    width, rank = config["hc_count"] * config["hidden_size"], config["hc_lowrank"]
    return {
        "hc_norm.weight": (width,),
        "input_mix_weight_down.weight": (rank, width),
        "input_mix_weight_up.weight": (width, rank),
    }


def _connections(config):
    count = config["hc_count"]
    shapes = _stream_mixer(config)
    shapes["block_inject_weight.weight"] = count, count * config["hidden_size"]
    return _under("attn_hyper_connection", shapes) | _under("mlp_hyper_connection", shapes)


def _ngrams(config, layer):
    if layer + 1 not in config["ple_layer_ids"]:
        return {}
    hidden, inputs = config["hidden_size"], config["ple_embed_dim"]
    width, base = config["hc_count"] * hidden, config["ngram_vocab_size_base"]
    shapes = {f"norm_{name}.weight": (width,) for name in ("key", "query", "conv")}
    shapes |= {"key_proj.weight": (width, inputs), "value_proj.weight": (hidden, inputs)}
    shapes["conv1d.weight"] = width, 1, config.get("ple_conv_kernel_size", 4)
    heads, parts = (
        (config["ngram_size"] - 1) * config["heads_per_ngram"],
        config["split_ngram_parts"],
    )
    primes = [n for n in range(base, base + 300) if all(n % d for d in range(2, isqrt(n) + 1))]
    used = sum(primes[config["ple_layer_ids"].index(layer + 1) * heads :][:heads])
    piece = -(-used // 128) * 128 // parts, inputs // heads
    return shapes | {f"ple_embedding.ngram_embedding.shard_{n}.weight": piece for n in range(parts)}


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

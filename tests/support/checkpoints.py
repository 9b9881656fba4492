"""Tiny checkpoints with random weights."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support import gemma_checkpoints as gemma
from tests.support import llama_kin
from tests.support import qwen_checkpoints as qwen

DEFAULTS = {
    "vocab_size": 515,
    "hidden_size": 160,
    "intermediate_size": 296,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "torch_dtype": "bfloat16",
}
FAMILIES = {  # windows are no whole number of pages
    **qwen.FAMILIES,
    **gemma.FAMILIES,
    **llama_kin.FAMILIES,
    "mistral": {"sliding_window": 75},
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 104,
        "norm_topk_prob": True,
    },
    "gemma3_text": {
        "hidden_size": 168,  # transformers wants a multiple of the number of heads
        "sliding_window": 75,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 96,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "tie_word_embeddings": True,
    },
}


def write_checkpoint(folder, architecture="llama", **config_overrides):
    """Writes config.json and model.safetensors. The default sizes fill no tile evenly."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = DEFAULTS | {"model_type": architecture} | FAMILIES.get(architecture, {})
    config |= config_overrides
    (folder / "config.json").write_text(json.dumps(config))
    generator = torch.Generator().manual_seed(0)
    weights = {}
    gain = 0 if architecture == "gemma3_text" else 1  # Gemma stores a norm's weights less 1
    for name, shape in _shapes(config).items():
        noise = torch.randn(shape, generator=generator)
        weight = gain + 0.2 * noise if "norm" in name else 1.5 * noise / shape[-1] ** 0.5
        if architecture in qwen.FAMILIES:
            weight = qwen.values(name, noise)
        if architecture in gemma.FAMILIES:
            weight = gemma.values(config, name, noise)
        if architecture in llama_kin.FAMILIES:
            weight = llama_kin.values(name, noise, weight)
        weights[name] = weight.to(getattr(torch, config["torch_dtype"]))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _shapes(config):
    hidden = config["hidden_size"]
    shapes = {
        f"model.layers.{layer}.{name}": shape
        for layer in range(config["num_hidden_layers"])
        for name, shape in _block(config, layer).items()
    }
    shapes |= gemma.outer(config)
    shapes |= qwen.last(config) or {"model.norm.weight": (hidden,)}
    shapes["model.embed_tokens.weight"] = (config["vocab_size"], hidden)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    return shapes


def _block(config, layer):
    family, hidden, dim = config["model_type"], config["hidden_size"], config["head_dim"]
    if family in qwen.FAMILIES:
        return qwen.block(config, layer)
    if family in gemma.FAMILIES:
        return gemma.block(config, layer)
    q, kv = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    norms = ["input", "post_attention"]
    if family == "gemma3_text":
        norms += ["pre_feedforward", "post_feedforward"]
    block = {f"{norm}_layernorm.weight": (hidden,) for norm in norms} | _mlps(config, layer)
    projections = {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}
    for letter, shape in projections.items():
        block[f"self_attn.{letter}_proj.weight"] = shape
        if config["attention_bias"] or (family == "qwen2" and letter != "o"):
            block[f"self_attn.{letter}_proj.bias"] = shape[:1]
    if family in ("qwen3", "qwen3_moe", "gemma3_text"):
        block |= {"self_attn.q_norm.weight": (dim,), "self_attn.k_norm.weight": (dim,)}
    return llama_kin.block(config, layer, block) if family in llama_kin.FAMILIES else block


def _mlps(config, layer):
    hidden, count = config["hidden_size"], config.get("num_experts")
    skipped = (layer + 1) % config.get("decoder_sparse_step", 1)
    if not count or skipped or layer in config.get("mlp_only_layers", []):
        return _mlp("mlp", hidden, config["intermediate_size"])
    shapes = {"mlp.gate.weight": (count, hidden)}
    for expert in range(count):
        shapes |= _mlp(f"mlp.experts.{expert}", hidden, config["moe_intermediate_size"])
    return shapes


def _mlp(name, hidden, width):
    return {
        f"{name}.gate_proj.weight": (width, hidden),
        f"{name}.up_proj.weight": (width, hidden),
        f"{name}.down_proj.weight": (hidden, width),
    }

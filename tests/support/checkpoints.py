"""Tiny checkpoints with random weights."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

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


def write_checkpoint(folder, architecture="llama", **config_overrides):
    """Writes config.json and model.safetensors. The default sizes fill no tile evenly."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = DEFAULTS | {"model_type": architecture} | config_overrides
    (folder / "config.json").write_text(json.dumps(config))
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, shape in _shapes(config).items():
        noise = torch.randn(shape, generator=generator)
        weight = 1 + 0.2 * noise if "norm" in name else 1.5 * noise / shape[-1] ** 0.5
        weights[name] = weight.to(getattr(torch, config["torch_dtype"]))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _shapes(config):
    hidden, mlp, dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    block = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (mlp, hidden),
        "mlp.up_proj.weight": (mlp, hidden),
        "mlp.down_proj.weight": (hidden, mlp),
    }
    projections = {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}
    for letter, shape in projections.items():
        block[f"self_attn.{letter}_proj.weight"] = shape
        if config["attention_bias"]:
            block[f"self_attn.{letter}_proj.bias"] = shape[:1]
    if config["model_type"] == "qwen3":
        block |= {"self_attn.q_norm.weight": (dim,), "self_attn.k_norm.weight": (dim,)}
    shapes = {
        f"model.layers.{layer}.{name}": shape
        for layer in range(config["num_hidden_layers"])
        for name, shape in block.items()
    }
    shapes["model.norm.weight"] = (hidden,)
    shapes["model.embed_tokens.weight"] = (config["vocab_size"], hidden)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    return shapes

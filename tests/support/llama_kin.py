"""The configs and tensors of the families that vary Llama's block, in their published forms."""

import json

import torch
from safetensors.torch import load_file, save_file

GPT_OSS_YARN = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0}
GPT_OSS_YARN |= {"original_max_position_embeddings": 4096, "truncate": False}
MINISTRAL_YARN = {"rope_type": "yarn", "type": "yarn", "factor": 16.0}
MINISTRAL_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
MINISTRAL_YARN |= {"original_max_position_embeddings": 64, "llama_4_scaling_beta": 0.1}
FAMILIES = {
    "gpt_oss": {
        "intermediate_size": 96,
        "num_local_experts": 6,
        "num_experts_per_tok": 4,
        "sliding_window": 75,
        "attention_bias": True,
        "rope_theta": 150000,
        "rope_scaling": GPT_OSS_YARN,
        "swiglu_limit": 7.0,
    },
    "ministral3": {"rope_parameters": MINISTRAL_YARN, "rope_theta": 1e6},
    "glm4_moe": {
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 104,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 2.5,
        "use_qk_norm": True,
        "attention_bias": True,
        "partial_rotary_factor": 0.5,
    },
    "phi3": {"pad_token_id": 0},
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": 0, "tie_word_embeddings": True},
    "mixtral": {"intermediate_size": 104, "num_local_experts": 6, "num_experts_per_tok": 2},
}


def block(config, layer, llama):
    """The shapes of a layer's tensors, from those that a Llama of these sizes has."""
    family, hidden, width = (config[n] for n in ("model_type", "hidden_size", "intermediate_size"))
    count, shapes = config.get("num_local_experts"), dict(llama)
    if family in ("gpt_oss", "mixtral", "phi3"):
        shapes = {name: shape for name, shape in llama.items() if not name.startswith("mlp.")}
    if family == "gpt_oss":
        shapes["self_attn.sinks"] = (config["num_attention_heads"],)
        shapes |= {"mlp.router.weight": (count, hidden), "mlp.router.bias": (count,)}
        for name, shape in {"gate_up": (hidden, 2 * width), "down": (width, hidden)}.items():
            shapes[f"mlp.experts.{name}_proj"] = count, *shape
            shapes[f"mlp.experts.{name}_proj_bias"] = count, shape[1]
    elif family == "mixtral":
        shapes["block_sparse_moe.gate.weight"] = count, hidden
        for expert in range(count):
            shapes |= _mlp(f"block_sparse_moe.experts.{expert}", hidden, width, "w1 w3 w2")
    elif family == "phi3":
        rows = sum(shapes.pop(f"self_attn.{letter}_proj.weight")[0] for letter in "qkv")
        shapes["self_attn.qkv_proj.weight"] = rows, hidden
        shapes["mlp.gate_up_proj.weight"] = 2 * width, hidden
        shapes["mlp.down_proj.weight"] = hidden, width
    elif family == "glm4_moe":
        return _glm(config, layer, shapes)
    return shapes


def values(name, noise, usual):
    """Some gates reach their clamp, sinks take a real share, and a router's bias sways it."""
    if name.endswith("experts.gate_up_proj"):
        return noise / noise.shape[1] ** 0.5
    if name.endswith("experts.gate_up_proj_bias"):
        return 4 * noise
    if name.endswith("experts.down_proj"):
        return 0.1 * noise / noise.shape[1] ** 0.5
    if name.endswith("sinks"):
        return 4 + noise
    return 0.2 * noise if name.endswith("correction_bias") else usual


def long_rope(pairs):
    """The rope_scaling of a Phi-3 with so many pairs of channels that turn."""
    short, long = (torch.linspace(1, last, pairs).tolist() for last in (2.8, 60))
    return {"type": "longrope", "short_factor": short, "long_factor": long}


def write_mxfp4_twin(folder, twin):
    """Gives a gpt-oss random MXFP4 experts: `twin` has them packed, and `folder` in bf16."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    dense = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    packed, generator = dict(dense), torch.Generator().manual_seed(0)
    for name in [name for name in dense if name.endswith("_proj")]:
        count, inputs, outputs = packed.pop(name).shape
        shape, usual = (count, outputs, inputs // 32), 125 + int(dense[name].std().log2())
        codes = torch.randint(256, (*shape, 16), generator=generator).byte()
        scales = torch.randint(usual - 2, usual + 1, shape, generator=generator).byte()
        packed |= {f"{name}_blocks": codes, f"{name}_scales": scales}
        dense[name] = convert_moe_packed_tensors(codes, scales).contiguous()
    twin.mkdir(exist_ok=True)
    for path, weights in ((folder, dense), (twin, packed)):
        (path / "model.safetensors").unlink(missing_ok=True)
        save_file(weights, path / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (twin / "config.json").write_text(json.dumps(config))
    return twin


def _glm(config, layer, shapes):
    hidden, count = config["hidden_size"], config["n_routed_experts"]
    shapes.pop("self_attn.o_proj.bias", None)
    if config["use_qk_norm"]:
        shapes |= {f"self_attn.{letter}_norm.weight": (config["head_dim"],) for letter in "qk"}
    if layer < config["first_k_dense_replace"]:
        return shapes
    shapes = {name: shape for name, shape in shapes.items() if not name.startswith("mlp.")}
    shapes |= {"mlp.gate.weight": (count, hidden), "mlp.gate.e_score_correction_bias": (count,)}
    width = config["moe_intermediate_size"]
    for expert in range(count):
        shapes |= _mlp(f"mlp.experts.{expert}", hidden, width)
    return shapes | _mlp("mlp.shared_experts", hidden, width * config["n_shared_experts"])


def _mlp(module, hidden, width, names="gate_proj up_proj down_proj"):
    shapes = zip(names.split(), [(width, hidden), (width, hidden), (hidden, width)], strict=True)
    return {f"{module}.{name}.weight": shape for name, shape in shapes}

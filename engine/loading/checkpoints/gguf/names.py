"""What GGUF calls each of a model's tensors."""

import re

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"
ROPE_FACTORS = "rope_freqs.weight"

_OUTER = {
    "model.embed_tokens.weight": EMBEDDING,
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": HEAD,
}
_ATTENTION = {
    "input_layernorm.weight": "attn_norm.weight",
    "self_attn.q_proj.weight": "attn_q.weight",
    "self_attn.k_proj.weight": "attn_k.weight",
    "self_attn.v_proj.weight": "attn_v.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    "post_attention_layernorm.weight": "ffn_norm.weight",
}
_QKV_BIASES = {f"self_attn.{letter}_proj.bias": f"attn_{letter}.bias" for letter in "qkv"}
_BIASES = _QKV_BIASES | {"self_attn.o_proj.bias": "attn_output.bias"}
_QK_NORMS = {f"self_attn.{letter}_norm.weight": f"attn_{letter}_norm.weight" for letter in "qk"}
_MLP = {f"mlp.{part}_proj.weight": f"ffn_{part}.weight" for part in ("gate", "up", "down")}
_EXPERTS = {"mlp.gate.weight": "ffn_gate_inp.weight"} | {
    f"mlp.experts.{part}_proj.weight": f"ffn_{part}_exps.weight" for part in ("gate", "up", "down")
}
_GEMMA_NORMS = {
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "pre_feedforward_layernorm.weight": "ffn_norm.weight",
    "post_feedforward_layernorm.weight": "post_ffw_norm.weight",
}

# By `general.architecture`: the tensors that a layer may have.
LAYERS = {
    "llama": _ATTENTION | _BIASES | _MLP,
    "qwen2": _ATTENTION | _QKV_BIASES | _MLP,
    "qwen3": _ATTENTION | _BIASES | _QK_NORMS | _MLP,
    "qwen3moe": _ATTENTION | _BIASES | _QK_NORMS | _EXPERTS,
    "gemma3": _ATTENTION | _QK_NORMS | _MLP | _GEMMA_NORMS,
}


def stored_name(architecture: str, name: str) -> tuple[str, int | None]:
    """Also the expert's number, if it is an expert's: a layer's experts share one tensor."""
    match = re.fullmatch(r"model\.layers\.(\d+)\.(?:(mlp\.experts\.)(\d+)\.)?(.+)", name)
    if match is None:
        return _OUTER.get(name, name), None
    layer, experts, expert, rest = match.groups("")
    inner = LAYERS[architecture].get(experts + rest, rest)
    return f"blk.{layer}.{inner}", int(expert) if expert else None


def known_names(architecture: str, num_layers: int) -> set[str]:
    inner = LAYERS[architecture].values()
    layers = (f"blk.{layer}.{name}" for layer in range(num_layers) for name in inner)
    return {*_OUTER.values(), ROPE_FACTORS, *layers}

"""Writes the Qwen models that have gated delta nets as llama.cpp's converter does."""

import re

import gguf
import numpy as np

from stoker.engine.models.registry import config_from

ARCHITECTURES = {
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
    "qwen4_exp_text": "qwen4exp",
}
KEYS = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "full_attention_interval": "full_attention_interval",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "eos_token_id": "ple.eos_token_id",
}
QWEN4_NAMES = {
    r"model\.layers": "blk",
    "hc_norm": "norm",
    "input_mix_weight_": "",
    r"model\.hyper_connection_mixer\.": "output_hc_",
    r"attn_hyper_connection\.": "hc_attn_",
    r"mlp_hyper_connection\.": "hc_ffn_",
    "block_inject_weight": "inject",
    r"self_attn\.(indexer\..)_layernorm": r"\1_norm",
    r"ple\.(\w+?)(_proj)?\.": r"ple_\1.",
}


def keys(config):
    """Beyond those that all families have."""
    own = {key: config.get(field) for field, key in KEYS.items()}
    own["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    own["rope.dimension_count"] = config["head_dim"] // 4
    own["rope.dimension_sections"] = [11, 11, 10, 0]
    if config["model_type"] == "qwen4_exp_text":
        model = config_from(config, "")
        ((ngrams, _),), group = model.ngram_layers, config["indexer_compress_ratio"]
        own["attention.compress_ratios"] = [0 if each else group for each in model.recurrent]
        own["embedding_length_per_layer_input"] = ngrams.head_dim
        own["ple.layers"] = [ngrams.layer]
        own["ple.layer_multipliers"] = np.array(ngrams.hash.multipliers, np.uint64)
        own["ple.head_vocab_sizes"] = list(ngrams.hash.sizes)
        own["ple.head_offsets"] = list(ngrams.hash.offsets)
    return own


def tensors(config, weights):
    is_next = config["model_type"] == "qwen3_next"
    architecture = gguf.MODEL_ARCH.QWEN3NEXT if is_next else gguf.MODEL_ARCH.QWEN35MOE
    if "num_experts" not in config:
        architecture = gguf.MODEL_ARCH.QWEN35
    names, groups = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"]), {}
    for source in sorted(weights):
        changed = _changed(config, source, weights[source].float().numpy())
        for part, values in _parts(config, source, changed):
            stored = names.get_name(part, (".weight", ".bias")) or _qwen4_name(part)
            groups.setdefault(stored, []).append(values)
    return {stored: np.concatenate(each) for stored, each in groups.items()}


def _qwen4_name(name):
    """The gguf package does not know these yet."""
    for old, new in QWEN4_NAMES.items():
        name = re.sub(old, new, name)
    return name


def _changed(config, name, values):
    if name.endswith("A_log"):
        values = -np.exp(values)
    elif "conv1d" in name or "shared_expert_gate" in name:
        values = values.squeeze()
    elif "norm" in name and not name.endswith("linear_attn.norm.weight"):
        values = values + 1
    if config["model_type"] == "qwen3_next" or not re.search(r"linear_attn\.(?!norm)", name):
        return values
    if "out_proj" in name:
        return _tiled(config, values.T).T
    first = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    first *= "qkv" in name or "conv1d" in name
    return np.concatenate([values[:first], _tiled(config, values[first:])])


def _tiled(config, rows):
    heads = config["linear_num_key_heads"]
    groups = rows.reshape(heads, config["linear_num_value_heads"] // heads, -1)
    return groups.swapaxes(0, 1).reshape(rows.shape)


def _parts(config, name, values):
    """The tensors that one becomes. Those of one name are then joined."""
    block = re.sub(r"model\.layers\.(\d+)\..*", r"blk.\1", name)
    if name.endswith("experts.gate_up_proj"):
        halves = "ffn_gate_exps", "ffn_up_exps"
        return zip(
            [f"{block}.{half}.weight" for half in halves], np.split(values, 2, 1), strict=True
        )
    if name.endswith("experts.down_proj"):
        return [(f"{name}.weight", values)]
    if ".experts." in name:
        return [(re.sub(r"experts\.\d+", "experts", name), values[None])]
    if "ngram_embedding" in name:
        return [("per_layer_token_embd.weight", values)]
    if "index_qk_proj" in name:
        q, k = np.split(values, [-config["indexer_head_dim"]])
        return [(f"{block}.indexer.q_proj.weight", q), (f"{block}.indexer.k_proj.weight", k)]
    if "in_proj_qkvz" in name:
        heads, dim = config["linear_num_key_heads"], config["linear_key_head_dim"]
        by_head = values.reshape(heads, -1, values.shape[1])
        q, k, rest = np.split(by_head, [dim, 2 * dim], axis=1)
        parts = [np.vstack(part) for part in (q, k, *np.split(rest, 2, axis=1))]
        stored = [f"{block}.attn_qkv.weight"] * 3 + [f"{block}.attn_gate.weight"]
        return zip(stored, parts, strict=True)
    return [(name.replace("dt_bias", "dt_proj.bias"), values)]

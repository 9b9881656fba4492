"""Writes tiny GGUF files, by the conventions of llama.cpp's converter."""

import json
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, TokenType

from tests.support import gemma_checkpoints as gemma
from tests.support import llama_kin, llama_kin_gguf
from tests.support import qwen_gguf_files as qwen
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, CONTROLS, TOKENIZER, VOCAB_SIZE

ARCHITECTURES = {"mistral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
ARCHITECTURES |= {"gemma4_text": "gemma4", "gemma4_unified_text": "gemma4"}
ARCHITECTURES |= llama_kin_gguf.ARCHITECTURES
KEYS = {  # by config.json's names
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "sliding_window": "attention.sliding_window",
    "sliding_window_pattern": "attention.sliding_window_pattern",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
PIECES = [TOKENIZER.id_to_token(token) for token in range(VOCAB_SIZE)]
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": PIECES,
    "tokenizer.ggml.scores": [-float(token) for token in range(VOCAB_SIZE)],
    "tokenizer.ggml.token_type": [
        int(TokenType.CONTROL if piece in CONTROLS else TokenType.NORMAL) for piece in PIECES
    ],
    "tokenizer.chat_template": CHAT_TEMPLATE,
}


def write_gguf(path, architecture, metadata, tensors=None, kind="F32", tensors_per_file=0):
    """Matrices are stored as `kind`. A value of None leaves its key out. Returns the first file."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_file)
    for key, value in metadata.items():
        if isinstance(value, np.ndarray):
            writer.add_key_value(key, value.tolist(), GGUFValueType.ARRAY, GGUFValueType.UINT64)
        elif value is not None:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for name, values in (tensors or {}).items():
        is_exact = values.ndim == 1 or "_inp" in name or "conv1d" in name
        stored = GGMLQuantizationType["F32" if is_exact else kind]
        writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def convert(folder, path, metadata=None, tensors=None, **options):
    """The safetensors model in `folder`, with the tiny tokenizer and any changes that are given."""
    from safetensors.torch import load_file

    config = json.loads((folder / "config.json").read_text())
    if name := qwen.ARCHITECTURES.get(config["model_type"]):
        keys = {key: config.get(field) for field, key in KEYS.items()} | qwen.keys(config)
        keys = {f"{name}.{key}": value for key, value in keys.items()}
        own = qwen.tensors(config, load_file(folder / "model.safetensors")) | (tensors or {})
        own = {key: values for key, values in own.items() if values is not None}
        return write_gguf(path, name, keys | SENTENCEPIECE | (metadata or {}), own, **options)
    name = ARCHITECTURES.get(config["model_type"], config["model_type"])
    architecture = next(key for key, text in gguf.MODEL_ARCH_NAMES.items() if text == name)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    groups, weights = {}, load_file(folder / "model.safetensors")
    for families, kin in ((gemma.FAMILIES, gemma), (llama_kin.FAMILIES, llama_kin_gguf)):
        if config["model_type"] in families:
            tensors = kin.gguf_tensors(config, weights) | (tensors or {})
            keys = {f"{name}.{key}": value for key, value in kin.gguf_keys(config).items()}
            metadata = keys | (metadata or {})
    for source, weight in sorted(weights.items()):
        values = weight.float().numpy()
        if name in ("llama", "mistral3", "smollm3") and re.search(r"\.[qk]_proj", source):
            halves = values.reshape(-1, 2, config["head_dim"] // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if name in ("gemma2", "gemma3") and source.endswith("norm.weight"):
            values = values + 1
        stored = names.get_name(re.sub(r"experts\.\d+", "experts", source), (".weight", ".bias"))
        groups.setdefault(stored, []).append(values)
    own = {key: np.stack(each) if "_exps" in key else each[0] for key, each in groups.items()}
    keys = {f"{name}.{key}": config.get(field) for field, key in KEYS.items()}
    own = {key: values for key, values in (own | (tensors or {})).items() if values is not None}
    return write_gguf(path, name, keys | SENTENCEPIECE | (metadata or {}), own, **options)

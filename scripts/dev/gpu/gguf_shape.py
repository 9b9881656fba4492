"""Writes a Llama's shape as a GGUF file with the types of llama.cpp's Q4_K_M."""

from collections.abc import Iterator
from math import prod
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFWriter
from gguf import GGMLQuantizationType as Kind

from ....workers.tokenizer_files.dummy import CHAT_TEMPLATE
from .shapes import Config

# Where a block's fp16 scales lie, and values for them that give weights of about 1.
SCALES = {Kind.Q4_K: (0, [0.004, 0.03]), Kind.Q5_K: (0, [0.002, 0.03]), Kind.Q6_K: (208, [0.0007])}


def write_q4_k_m(path: Path, config: Config, is_filled: bool) -> Path:
    """Unless it `is_filled` with random blocks, its weights are holes: zeros that take no disk."""
    writer, tensors = GGUFWriter(path, "llama"), list(_tensors(config))
    _describe(writer, config)
    for name, shape, kind in tensors:
        writer.add_tensor_info(name, shape, np.dtype(np.float32), _size(shape, kind), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    generator, end = np.random.default_rng(0), path.stat().st_size
    with path.open("r+b") as file:
        for _, shape, kind in tensors:
            start = writer.ggml_pad(end, writer.data_alignment)
            end = start + _size(shape, kind)
            if is_filled:
                file.seek(start)
                file.write(_random(generator, shape, kind))
        file.truncate(end)
    return path


def _describe(writer: GGUFWriter, config: Config) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(pieces + [f"<{n}>" for n in range(len(pieces), config["vocab_size"])])
    writer.add_chat_template(CHAT_TEMPLATE)


def _tensors(config: Config) -> Iterator[tuple[str, tuple[int, ...], Kind]]:
    hidden, width, layers = (
        config[key] for key in ("hidden_size", "intermediate_size", "num_hidden_layers")
    )
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    yield "token_embd.weight", (config["vocab_size"], hidden), Kind.Q4_K
    yield "output.weight", (config["vocab_size"], hidden), Kind.Q6_K
    yield "output_norm.weight", (hidden,), Kind.F32
    for n in range(layers):
        is_finer = not layers // 8 <= n < 7 * layers // 8 or (n - layers // 8) % 3 == 2
        for name, shape, kind in (
            ("attn_norm", (hidden,), Kind.F32),
            ("attn_q", (hidden, hidden), Kind.Q4_K),
            ("attn_k", (kv, hidden), Kind.Q4_K),
            ("attn_v", (kv, hidden), Kind.Q6_K if is_finer else Kind.Q5_K),
            ("attn_output", (hidden, hidden), Kind.Q4_K),
            ("ffn_norm", (hidden,), Kind.F32),
            ("ffn_gate", (width, hidden), Kind.Q4_K),
            ("ffn_up", (width, hidden), Kind.Q4_K),
            ("ffn_down", (hidden, width), Kind.Q6_K if is_finer else Kind.Q4_K),
        ):
            yield f"blk.{n}.{name}.weight", shape, kind


def _size(shape: tuple[int, ...], kind: Kind) -> int:
    weights, size = GGML_QUANT_SIZES[kind]
    return prod(shape) // weights * size


def _random(generator: np.random.Generator, shape: tuple[int, ...], kind: Kind) -> bytes:
    if kind == Kind.F32:
        return np.ones(shape, np.float32).tobytes()
    blocks = generator.integers(0, 256, _size(shape, kind), np.uint8)
    start, values = SCALES[kind]
    scales = (np.array(values) * shape[-1] ** -0.5).astype(np.float16).view(np.uint8)
    blocks.reshape(-1, GGML_QUANT_SIZES[kind][1])[:, start : start + len(scales)] = scales
    return blocks.tobytes()

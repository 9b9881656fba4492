"""Gemma 3's text model: local and global layers, with a norm on both sides of each sublayer."""

import dataclasses
from typing import ClassVar, Generic

from msgspec import convert
from msgspec.structs import replace

from ..weights.builder import Builder
from .config import Count, Fields, ModelConfig
from .layers import X
from .rope import Positive, read_rope
from .windows import Windows

# Where the text model lies: on its own, and in the two spellings of a multimodal checkpoint.
HEADS = {
    "model": "lm_head",
    "language_model.model": "language_model.lm_head",
    "model.language_model": "lm_head",
}


class LocalLayers(Windows, kw_only=True):
    sliding_window_pattern: Count = 6  # the last layer of every so many is global
    query_pre_attn_scalar: Positive = 256
    rope_local_base_freq: Positive = 1e4
    rope_parameters: dict[str, Fields | None] | None = None  # by the type of layer


class Gemma3Block(Generic[X]):
    def __init__(self, build: Builder[X], name: str, layer: int) -> None:
        self.pre_attention_norm = build.norm(f"{name}.input_layernorm")
        self.qkv = build.qkv(f"{name}.self_attn")
        self.attend = build.attention(f"{name}.self_attn", layer, qk_norm=True)
        self.attention_out = build.attention_out(f"{name}.self_attn.o_proj")
        self.post_attention_norm = build.norm(f"{name}.post_attention_layernorm")
        self.pre_mlp_norm = build.norm(f"{name}.pre_feedforward_layernorm")
        self.mlp = build.mlp(f"{name}.mlp")
        self.post_mlp_norm = build.norm(f"{name}.post_feedforward_layernorm")


class Gemma3(Generic[X]):
    defaults: ClassVar[Fields] = {  # a multimodal config omits whatever equals these
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
    activation = ("hidden_activation", "gelu_pytorch_tanh")

    @staticmethod
    def configure(config: ModelConfig, fields: Fields) -> ModelConfig:
        local = convert(fields, LocalLayers)
        sliding = (local.rope_parameters or {}).get("sliding_attention") or {}
        return replace(
            config,
            windows=local.of_layers(lambda layer: (layer + 1) % local.sliding_window_pattern > 0),
            local_rope=read_rope(sliding, fields, local.rope_local_base_freq),
            score_divisor=local.query_pre_attn_scalar,
            gate="gelu_tanh",
        )

    def __init__(self, build: Builder[X]) -> None:
        build = dataclasses.replace(build, norm_offset=1.0)
        root = next((r for r in HEADS if f"{r}.norm.weight" in build.checkpoint), "model")
        self.embed, self.unembed = build.vocabulary(
            f"{root}.embed_tokens", HEADS[root], scale=build.config.hidden_size**0.5
        )
        self.blocks = [Gemma3Block(build, f"{root}.layers.{n}", n) for n in build.layers()]
        self.norm = build.norm(f"{root}.norm")
        self.keep_outputs = build.keep_outputs

    def __call__(self) -> X:
        """The logits of the step's output rows, [outputs, vocabulary]."""
        x = self.embed()  # [tokens, hidden]
        residual: X | None = None
        for block in self.blocks:
            x, residual = block.pre_attention_norm(x, residual)
            x = block.attend(block.qkv(x))  # [tokens, heads * head_dim]
            if block is self.blocks[-1]:  # all KV is stored, so the other rows are done
                x, residual = self.keep_outputs(x), self.keep_outputs(residual)
            x, _ = block.post_attention_norm(block.attention_out(x), None)
            x, residual = block.pre_mlp_norm(x, residual)
            x, _ = block.post_mlp_norm(block.mlp(x), None)
        x, _ = self.norm(x, residual)
        return self.unembed(x)

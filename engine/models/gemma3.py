"""Gemma 3's text model: local and global layers, with a norm on both sides of each sublayer."""

import dataclasses
from typing import ClassVar, Generic

from msgspec import convert
from msgspec.structs import replace

from ..loading.builder import Builder
from ..loading.checkpoints.tying import root_of
from ..loading.layers import X
from .common.config import Count, Fields, ModelConfig
from .common.rope import Positive
from .common.windows import Windows
from .gemma3_ropes import global_rope, local_rope


class LocalLayers(Windows, kw_only=True):
    sliding_window_pattern: Count = 6  # the last layer of every so many is global
    query_pre_attn_scalar: Positive = 256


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
        "rope_local_base_freq": 1e4,
        "tie_word_embeddings": True,
    }
    activation_field = "hidden_activation"
    activations = ("gelu_pytorch_tanh", "gelu_new")
    rope = staticmethod(global_rope)

    @staticmethod
    def configure(config: ModelConfig, fields: Fields) -> ModelConfig:
        local = convert(fields, LocalLayers)
        return replace(
            config,
            windows=local.of_layers(lambda layer: (layer + 1) % local.sliding_window_pattern > 0),
            local_rope=local_rope(fields),
            score_divisor=local.query_pre_attn_scalar,
            gate="gelu_tanh",
        )

    def __init__(self, build: Builder[X]) -> None:
        build = dataclasses.replace(build, norm_offset=1.0)
        root = root_of(build.checkpoint)
        self.embed, self.unembed = build.vocabulary(scale=build.config.hidden_size**0.5)
        self.blocks = [Gemma3Block(build, f"{root}.layers.{n}", n) for n in build.layers()]
        self.norm = build.norm(f"{root}.norm")
        self.keep_outputs = build.keep_outputs
        build.finish()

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

"""Gemma 3's text model: local and global layers, with a norm on both sides of each sublayer."""

from dataclasses import replace
from typing import Any, ClassVar, Generic

import numpy as np
from msgspec import convert
from numpy.typing import NDArray

from .common.builder import Builder, CausalLM, X
from .common.config import Count, Fields
from .common.gguf import GgufArchitecture
from .common.multimodal import text_modules
from .common.rope import Positive, Rope
from .common.specs import AttentionSpec, MlpSpec, NormSpec
from .common.windows import Windows
from .gemma3_ropes import global_rope, local_rope
from .llama import GGUF_ATTENTION, GGUF_MLP, LlamaConfig, SelfAttention
from .qwen3 import GGUF_QK_NORMS

WINDOW_PATTERN = 6  # the last layer of every so many is global
LAYERS_OF_27B = 62  # the one size whose scores are not scaled by its heads' width
GGUF_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


class Gemma3Gguf(GgufArchitecture):
    name = "gemma3"
    layer_names = GGUF_ATTENTION | GGUF_QK_NORMS | GGUF_MLP | GGUF_NORMS

    def own_fields(self) -> Fields:
        slides = WINDOW_PATTERN if self.window_pattern is None else self.window_pattern
        if isinstance(slides, int):
            slides = [(layer + 1) % slides > 0 for layer in range(self.block_count)]
        is_27b = self.block_count == LAYERS_OF_27B
        divisor = self.embedding_length // self.heads if is_27b else self.head_dim
        return {
            "query_pre_attn_scalar": divisor,
            "sliding_window": self.window or None,
            "layer_types": [
                "sliding_attention" if self.window and each else "full_attention" for each in slides
            ],
            "rope_local_base_freq": self.window_theta,
        }

    def restore(self, tensor: str, values: NDArray[Any]) -> NDArray[Any]:
        """The file has the norms' offset of 1 folded in."""
        return values.astype(np.float32) - 1 if tensor.endswith("norm.weight") else values


class Gemma3Fields(Windows, kw_only=True):
    sliding_window_pattern: Count = WINDOW_PATTERN
    query_pre_attn_scalar: Positive = 256


class Gemma3Config(LlamaConfig, frozen=True, kw_only=True):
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
    gguf = Gemma3Gguf
    read_rope = staticmethod(global_rope)

    local_rope: Rope  # of the layers that have a window
    score_divisor: float

    @staticmethod
    def read_own(fields: Fields) -> Fields:
        own = convert(fields, Gemma3Fields)
        return {
            "windows": own.of_layers(lambda layer: (layer + 1) % own.sliding_window_pattern > 0),
            "local_rope": local_rope(fields),
            "score_divisor": own.query_pre_attn_scalar,
        }

    @property
    def norm(self) -> NormSpec:
        return NormSpec(self.rms_norm_eps, offset=1.0)

    def attention(self, layer: int) -> AttentionSpec:
        spec, scale = super().attention(layer), self.score_divisor**-0.5
        rope = self.local_rope if spec.cache.window else self.rope
        return replace(spec, rope=rope, scale=scale, qk_norm=self.norm)

    def mlp(self, layer: int) -> MlpSpec:
        return MlpSpec(self.intermediate_size, "gelu_tanh")

    def model(self, build: Builder[X]) -> CausalLM[X]:
        root, lm_head = text_modules(build)
        embed, head = build.embedding_and_head(
            f"{root}.embed_tokens", lm_head, self.hidden_size**0.5
        )
        return CausalLM(embed, Gemma3(self, build.at(root)), head)

    def ropes(self) -> dict[str, Rope]:
        return {"": self.rope, "local": self.local_rope}

    def kv_fingerprint_extras(self) -> str:
        return f" score_divisor={self.score_divisor:.9g}" + super().kv_fingerprint_extras()


class Gemma3Block(Generic[X]):
    def __init__(self, config: Gemma3Config, build: Builder[X], layer: int) -> None:
        build = build.at(f"layers.{layer}")
        self.pre_attention_norm = build.norm("input_layernorm", config.norm)
        self.attention = SelfAttention(build.at("self_attn"), config.attention(layer))
        self.post_attention_norm = build.norm("post_attention_layernorm", config.norm)
        self.pre_mlp_norm = build.norm("pre_feedforward_layernorm", config.norm)
        self.mlp = config.build_mlp(build.at("mlp"), config.mlp(layer))
        self.post_mlp_norm = build.norm("post_feedforward_layernorm", config.norm)


class Gemma3(Generic[X]):
    def __init__(self, config: Gemma3Config, build: Builder[X]) -> None:
        layers = build.progress(config.num_hidden_layers)
        self.blocks = [Gemma3Block(config, build, layer) for layer in layers]
        self.norm = build.norm("norm", config.norm)
        self.select_logit_rows = build.select_logit_rows()

    def __call__(self, x: X) -> X:
        residual: X | None = None
        for block in self.blocks:
            x, residual = block.pre_attention_norm(x, residual)  # [tokens, hidden]
            x = block.attention.attend(block.attention.qkv(x))  # [tokens, heads * head_dim]
            if block is self.blocks[-1]:  # all KV is stored, so the other rows are done
                x, residual = self.select_logit_rows(x), self.select_logit_rows(residual)
            x, _ = block.post_attention_norm(block.attention.out(x), None)
            x, residual = block.pre_mlp_norm(x, residual)
            x, _ = block.post_mlp_norm(block.mlp(x), None)
        x, _ = self.norm(x, residual)
        return x

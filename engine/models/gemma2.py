"""Gemma 2: local and global layers, a norm on both sides of each sublayer, and two soft caps."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Generic

import numpy as np
from msgspec import Meta, convert, field
from numpy.typing import NDArray

from .common.builder import Builder, CausalLM, Op, X
from .common.config import Fields
from .common.gguf import GgufArchitecture, Size
from .common.multimodal import text_modules
from .common.rope import Positive
from .common.specs import AttentionSpec, MlpSpec, NormSpec
from .common.windows import Windows
from .llama import GGUF_ATTENTION, GGUF_MLP, LlamaConfig, SelfAttention

Cap = Annotated[float, Meta(ge=1e-3, le=1e6)]
GGUF_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


class GemmaGguf(GgufArchitecture):
    """What the files of Gemma 2 and 3 have in common."""

    usual_pattern: ClassVar[int]  # of its windows
    layers_of_27b: ClassVar[int]  # the one size whose scores are not scaled by its heads' width

    def own_fields(self) -> Fields:
        is_27b = self.num_layers == self.layers_of_27b
        divisor = self.embedding_length // self.heads if is_27b else self.head_dim
        return {
            "query_pre_attn_scalar": divisor,
            "sliding_window": self.window or None,
            "layer_types": self.layer_types(self.usual_pattern),
        }

    def restore(self, tensor: str, values: NDArray[Any]) -> NDArray[Any]:
        """The file has the norms' offset of 1 folded in."""
        return values.astype(np.float32) - 1 if tensor.endswith("norm.weight") else values


class Gemma2Gguf(GemmaGguf, kw_only=True):
    name = "gemma2"
    layer_names = GGUF_ATTENTION | GGUF_MLP | GGUF_NORMS
    usual_pattern = 2
    layers_of_27b = 46

    window: Size = field(name="attention.sliding_window", default=4096)
    window_theta: float = field(name="rope.freq_base_swa", default=0.0)
    attn_logit_softcapping: float = 50.0
    final_logit_softcapping: float = 30.0

    def own_fields(self) -> Fields:
        if self.window_theta not in (0, self.theta):
            raise ValueError("Gemma 2 has one rope, but rope.freq_base_swa gives it another")
        caps = {
            "attn_logit_softcapping": self.attn_logit_softcapping,
            "final_logit_softcapping": self.final_logit_softcapping,
        }
        return super().own_fields() | caps


class Gemma2Fields(Windows, kw_only=True):
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Cap | None = 50.0
    final_logit_softcapping: Cap | None = 30.0


class Gemma2Config(LlamaConfig, frozen=True, kw_only=True):
    defaults: ClassVar[Fields] = {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }
    activation_field = "hidden_activation"
    activations = ("gelu_pytorch_tanh", "gelu_new")
    understood: ClassVar[tuple[str, ...]] = ("attn_logit_softcapping", "final_logit_softcapping")
    gguf: ClassVar[type[GgufArchitecture] | None] = Gemma2Gguf

    score_divisor: float
    score_cap: float = 0.0
    logit_cap: float = 0.0

    @staticmethod
    def read_own(fields: Fields) -> Fields:
        own = convert(fields, Gemma2Fields)
        return {
            "windows": own.of_layers(lambda layer: layer % 2 == 0),
            "score_divisor": own.query_pre_attn_scalar,
            "score_cap": own.attn_logit_softcapping or 0.0,
            "logit_cap": own.final_logit_softcapping or 0.0,
        }

    @property
    def norm(self) -> NormSpec:
        return NormSpec(self.rms_norm_eps, offset=1.0)

    def attention(self, layer: int) -> AttentionSpec:
        scale = self.score_divisor**-0.5
        return replace(super().attention(layer), scale=scale, score_cap=self.score_cap)

    def mlp(self, layer: int) -> MlpSpec:
        return MlpSpec(self.intermediate_size, "gelu_tanh")

    def backbone(self, build: Builder[X]) -> Op[X]:
        return Gemma2(self, build)

    def model(self, build: Builder[X]) -> CausalLM[X]:
        (root, lm_head), scale = text_modules(build), self.hidden_size**0.5
        embed, head = build.embedding_and_head(f"{root}.embed_tokens", lm_head, scale)
        math, cap = build.arithmetic, self.logit_cap
        backbone = self.backbone(build.at(root))
        return CausalLM(embed, backbone, (lambda x: math.soft_cap(head(x), cap)) if cap else head)

    def kv_fingerprint_extras(self) -> str:
        cap = f" score_cap={self.score_cap:.9g}" if self.score_cap else ""
        return f" score_divisor={self.score_divisor:.9g}{cap}" + super().kv_fingerprint_extras()


class Gemma2Block(Generic[X]):
    def __init__(self, config: Gemma2Config, build: Builder[X], layer: int) -> None:
        build = build.at(f"layers.{layer}")
        self.pre_attention_norm = build.norm("input_layernorm", config.norm)
        self.attention = SelfAttention(build.at("self_attn"), config.attention(layer))
        self.post_attention_norm = build.norm("post_attention_layernorm", config.norm)
        self.pre_mlp_norm = build.norm("pre_feedforward_layernorm", config.norm)
        self.mlp = config.build_mlp(build.at("mlp"), config.mlp(layer))
        self.post_mlp_norm = build.norm("post_feedforward_layernorm", config.norm)


class Gemma2(Generic[X]):
    def __init__(self, config: Gemma2Config, build: Builder[X]) -> None:
        layers = build.progress(config.num_hidden_layers)
        self.blocks = [Gemma2Block(config, build, layer) for layer in layers]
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

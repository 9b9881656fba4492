"""The Llama architecture, which the other families vary."""

from collections.abc import Sequence
from typing import ClassVar, Generic

import numpy as np
from numpy.typing import NDArray

from .common.builder import Builder, CausalLM, Op, Source, X
from .common.config import Fields, ModelConfig
from .common.gguf import GgufArchitecture
from .common.multimodal import text_modules
from .common.specs import AttentionSpec, KvHeads, MlpSpec, NormSpec, QueryHeads

QKV = ("q_proj", "k_proj", "v_proj")
GGUF_ATTENTION = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
}
GGUF_MLP = {"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}


class LlamaGguf(GgufArchitecture):
    name = "llama"
    layer_names = GGUF_ATTENTION | GGUF_MLP
    biased: ClassVar[tuple[str, ...]] = ("attn_q", "attn_k", "attn_v", "attn_output")

    def row_order(self, tensor: str, num_rows: int) -> NDArray[np.intp] | None:
        if ".q_proj." not in tensor and ".k_proj." not in tensor:
            return None
        # llama.cpp rotates neighbours together, so its files interleave each head's halves.
        return np.arange(num_rows).reshape(-1, self.head_dim // 2, 2).swapaxes(1, 2).ravel()


class LlamaConfig(ModelConfig, frozen=True):
    gguf: ClassVar[type[GgufArchitecture] | None] = LlamaGguf

    @staticmethod
    def read_own(fields: Fields) -> Fields:
        if fields.get("mlp_bias"):
            raise ValueError("biases in the MLP (mlp_bias) are not supported")
        return {}

    def attention(self, layer: int) -> AttentionSpec:
        return AttentionSpec(
            layer=layer,
            num_heads=self.num_attention_heads,
            cache=self.cache(layer),
            rope=self.rope,
            scale=self.head_dim**-0.5,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
        )

    def mlp(self, layer: int) -> MlpSpec:
        return MlpSpec(self.intermediate_size, "silu")

    def model(self, build: Builder[X]) -> CausalLM[X]:
        root, lm_head = text_modules(build)
        embed, head = build.embedding_and_head(f"{root}.embed_tokens", lm_head)
        return CausalLM(embed, Llama(self, build.at(root)), head)

    def self_attention(self, build: Builder[X], spec: AttentionSpec) -> "SelfAttention[X]":
        return SelfAttention(build, spec)

    def mlp_module(self, build: Builder[X]) -> str:
        """Its name in the layer that `build` is at."""
        return "mlp"

    def build_mlp(self, build: Builder[X], spec: MlpSpec) -> Op[X]:
        gate_up = build.gated_linear("gate_proj", "up_proj", spec)
        down = build.linear_from("down_proj", spec)
        return lambda x: down(gate_up(x))


class SelfAttention(Generic[X]):
    def __init__(self, build: Builder[X], spec: AttentionSpec, qkv: Sequence[Source] = QKV) -> None:
        q, kv = QueryHeads(spec), KvHeads(spec)
        self.qkv = build.linear_to({qkv[0]: q, qkv[1]: kv, qkv[2]: kv}, bias=spec.qkv_bias)
        self.attend = build.attention(spec, "q_norm", "k_norm")
        self.out = build.linear_from("o_proj", q, bias=spec.out_bias)


class LlamaBlock(Generic[X]):
    def __init__(self, config: LlamaConfig, build: Builder[X], layer: int) -> None:
        build, norm = build.at(f"layers.{layer}"), NormSpec(config.rms_norm_eps)
        self.attention_norm = build.norm("input_layernorm", norm)
        self.attention = config.self_attention(build.at("self_attn"), config.attention(layer))
        self.mlp_norm = build.norm("post_attention_layernorm", norm)
        self.mlp = config.build_mlp(build.at(config.mlp_module(build)), config.mlp(layer))


class Llama(Generic[X]):
    def __init__(self, config: LlamaConfig, build: Builder[X]) -> None:
        layers = build.progress(config.num_hidden_layers)
        self.blocks = [LlamaBlock(config, build, layer) for layer in layers]
        self.norm = build.norm("norm", NormSpec(config.rms_norm_eps))
        self.select_logit_rows = build.select_logit_rows()

    def __call__(self, x: X) -> X:
        residual: X | None = None
        for block in self.blocks:
            x, residual = block.attention_norm(x, residual)  # [tokens, hidden]
            x = block.attention.attend(block.attention.qkv(x))  # [tokens, heads * head_dim]
            if block is self.blocks[-1]:  # all KV is stored, so the other rows are done
                x, residual = self.select_logit_rows(x), self.select_logit_rows(residual)
            x, residual = block.mlp_norm(block.attention.out(x), residual)
            x = block.mlp(x)
        x, _ = self.norm(x, residual)
        return x

"""GLM-4.5's architecture: half of each head turns, and a sigmoid router chooses among experts."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta, Struct, convert

from .common.builder import Builder, Op, Steering, X
from .common.config import Count, Fields
from .common.gguf import GgufArchitecture, Tensors
from .common.rope import Positive, Rope, only_rope
from .common.specs import AttentionSpec, ExpertsSpec, MlpSpec, NormSpec
from .llama import GGUF_ATTENTION, GGUF_MLP, LlamaConfig
from .qwen3 import GGUF_QK_NORMS
from .qwen3_moe import GGUF_EXPERTS, build_experts

CHOICE_BIAS = "gate.e_score_correction_bias"
GGUF_OWN = {
    "post_attention_layernorm": "post_attention_norm",
    "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
    "mlp.shared_experts.up_proj": "ffn_up_shexp",
    "mlp.shared_experts.down_proj": "ffn_down_shexp",
}


class Glm4MoeGguf(GgufArchitecture, kw_only=True):
    name = "glm4moe"
    layer_names = GGUF_ATTENTION | GGUF_QK_NORMS | GGUF_MLP | GGUF_EXPERTS | GGUF_OWN
    biased = ("attn_q", "attn_k", "attn_v")
    tensor_names: ClassVar[dict[str, str]] = {f"mlp.{CHOICE_BIAS}": "exp_probs_b.bias"}
    unused_keys = ("rope.dimension_sections",)  # they only place the patches of images

    leading_dense_block_count: int = 0
    expert_shared_count: int = 0
    expert_group_count: int = 0
    expert_group_used_count: int = 0
    expert_gating_func: Literal[0, 2] = 0  # unstated, or sigmoid
    expert_weights_norm: bool = False
    expert_weights_scale: float = 0.0

    def own_fields(self) -> Fields:
        return {
            "first_k_dense_replace": self.leading_dense_block_count,
            "moe_intermediate_size": self.expert_feed_forward_length,
            "n_routed_experts": self.expert_count,
            "n_shared_experts": self.expert_shared_count,
            "num_experts_per_tok": self.expert_used_count,
            "n_group": self.expert_group_count or 1,
            "topk_group": self.expert_group_used_count or 1,
            "norm_topk_prob": self.expert_weights_norm,
            "routed_scaling_factor": self.expert_weights_scale or 1.0,
        }

    def implied_fields(self, tensors: Tensors) -> Fields:
        return {
            "attention_bias": "blk.0.attn_q.bias" in tensors,
            "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
        }


class Glm4MoeFields(Struct):
    use_qk_norm: bool = False
    first_k_dense_replace: Annotated[int, Meta(ge=0)] = 1
    moe_intermediate_size: Count = 1408
    n_routed_experts: Count = 128
    num_local_experts: Count | None = None  # another name for the same
    n_shared_experts: Annotated[int, Meta(ge=0, le=1024)] = 1
    num_experts_per_tok: Count = 8
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def experts(self) -> ExpertsSpec:
        if self.topk_group != self.n_group:
            raise ValueError(
                f"routing to {self.topk_group} of {self.n_group} groups of experts (n_group) "
                "is not supported"
            )
        width, shared = self.moe_intermediate_size, self.n_shared_experts
        return ExpertsSpec(
            width,
            count=self.num_local_experts or self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            normalize=self.norm_topk_prob,
            scoring="sigmoid",
            shared=MlpSpec(shared * width, "silu") if shared else None,
        )


class Glm4MoeConfig(LlamaConfig, frozen=True, kw_only=True):
    defaults: ClassVar[Fields] = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
    }
    partial_rotary = True
    understood = ("n_shared_experts", "routed_scaling_factor")
    gguf = Glm4MoeGguf

    has_qk_norm: bool
    num_dense_layers: int  # the first ones
    experts: ExpertsSpec
    routed_scale: float  # of the chosen experts' sum, beside the shared one's output

    @staticmethod
    def read_rope(fields: Fields) -> Rope:
        return only_rope(fields, partial_rotary_factor=0.5)

    @staticmethod
    def read_own(fields: Fields) -> Fields:
        own = convert(fields, Glm4MoeFields)
        return {
            "has_qk_norm": own.use_qk_norm,
            "num_dense_layers": own.first_k_dense_replace,
            "experts": own.experts(),
            "routed_scale": own.routed_scaling_factor,
        }

    def attention(self, layer: int) -> AttentionSpec:
        norm = NormSpec(self.rms_norm_eps) if self.has_qk_norm else None
        return replace(super().attention(layer), qk_norm=norm, out_bias=False)

    def mlp(self, layer: int) -> MlpSpec:
        return super().mlp(layer) if layer < self.num_dense_layers else self.experts

    def build_mlp(self, build: Builder[X], spec: MlpSpec) -> Op[X]:
        if not isinstance(spec, ExpertsSpec):
            return super().build_mlp(build, spec)
        choice_bias = build.vector(CHOICE_BIAS, spec.count)
        steering = Steering(choice_bias, np.full_like(choice_bias, self.routed_scale))
        route, mix = build.router("gate", spec), build_experts(build, spec, steering)
        if not spec.shared:
            return lambda x: mix(x, route(x))
        add = build.arithmetic.add
        shared = super().build_mlp(build.at("shared_experts"), spec.shared)
        return lambda x: add(shared(x), mix(x, route(x)))

    def kv_fingerprint_extras(self) -> str:
        experts = self.experts
        return (
            f" qk_norm={self.has_qk_norm:d} dense={self.num_dense_layers} experts={experts.count}"
            f" top_k={experts.top_k} expert_mlp={experts.width} normalize={experts.normalize:d}"
            f" scale={self.routed_scale:.9g} shared={experts.shared.width if experts.shared else 0}"
        )

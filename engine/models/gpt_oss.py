"""gpt-oss: experts with a clamped SwiGLU, attention sinks, and a window in every other layer."""

from dataclasses import replace
from typing import ClassVar

from msgspec import convert, field

from .common.builder import Builder, Op, X
from .common.config import Fields
from .common.gguf import GgufArchitecture
from .common.rope import ORIGINAL, Rope, only_rope
from .common.specs import SWIGLU_LIMIT, SWIGLU_SLOPE, AttentionSpec, ExpertsSpec, MlpSpec
from .common.windows import Windows
from .llama import GGUF_ATTENTION, LlamaConfig, LlamaGguf
from .mixtral import LocalExperts
from .qwen3_moe import build_experts

THETA = 150000.0
YARN = {"rope_type": "yarn", "factor": 32.0, ORIGINAL: 4096, "truncate": False}
WINDOW_PATTERN = 2  # the last layer of every so many is global
GGUF_EXPERTS = {
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.{}.gate_proj": "ffn_gate_exps",
    "mlp.experts.{}.up_proj": "ffn_up_exps",
    "mlp.experts.{}.down_proj": "ffn_down_exps",
}


class GptOssGguf(GgufArchitecture, kw_only=True):
    name = "gpt-oss"
    layer_names = (
        GGUF_ATTENTION | GGUF_EXPERTS | {"post_attention_layernorm": "post_attention_norm"}
    )
    biased = (*LlamaGguf.biased, *GGUF_EXPERTS.values())
    tensor_names: ClassVar[dict[str, str]] = {"self_attn.sinks": "attn_sinks.weight"}

    window_theta: float = field(name="rope.freq_base_swa", default=0.0)

    def own_fields(self) -> Fields:
        if self.window_theta not in (0, self.theta):
            raise ValueError("a rope.freq_base_swa other than rope.freq_base is not supported")
        return {
            "intermediate_size": self.expert_feed_forward_length or self.feed_forward_length,
            "num_local_experts": self.expert_count,
            "num_experts_per_tok": self.expert_used_count,
            "sliding_window": self.window or None,
            "layer_types": self.layer_types(WINDOW_PATTERN),
            "rope_parameters": {"rope_type": "default"},
        }

    def yarn_fields(self) -> Fields:
        return {"truncate": False}  # as the model was trained; GGUF has no key for it


class GptOssConfig(LlamaConfig, frozen=True, kw_only=True):
    defaults: ClassVar[Fields] = {
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    }
    gguf = GptOssGguf

    experts: ExpertsSpec

    @staticmethod
    def read_rope(fields: Fields) -> Rope:
        return only_rope(fields, rope_theta=THETA, rope_parameters=YARN)

    @staticmethod
    def read_own(fields: Fields) -> Fields:
        for name, usual in {"swiglu_alpha": SWIGLU_SLOPE, "swiglu_limit": SWIGLU_LIMIT}.items():
            if fields.get(name, usual) != usual:
                raise ValueError(f"a {name} other than {usual} is not supported")
        windows = convert(fields, Windows).of_layers(lambda layer: (layer + 1) % WINDOW_PATTERN > 0)
        experts = convert(fields, LocalExperts).spec()
        return {
            "windows": windows,
            "experts": replace(experts, gate="clamped_swiglu", has_bias=True),
        }

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), has_sinks=True)

    def mlp(self, layer: int) -> MlpSpec:
        return self.experts

    def build_mlp(self, build: Builder[X], spec: MlpSpec) -> Op[X]:
        route = build.router("router", self.experts, bias=True)
        if build.has("experts.0.up_proj.weight"):  # GGUF stores the projections apart
            mix = build_experts(build, self.experts)
        else:
            mix = build.interleaved_experts(
                self.experts, "experts.gate_up_proj", "experts.down_proj"
            )
        return lambda x: mix(x, route(x))

    def kv_fingerprint_extras(self) -> str:
        experts = self.experts
        return super().kv_fingerprint_extras() + f" experts={experts.count} top_k={experts.top_k}"

"""The Mixtral architecture: Mistral with each token routed to a few of several MLPs."""

from typing import ClassVar

from msgspec import Struct, convert

from .common.builder import Builder, Op, X
from .common.config import Count, Fields
from .common.rope import Rope, only_rope
from .common.specs import ExpertsSpec, MlpSpec
from .llama import GGUF_ATTENTION, LlamaConfig, LlamaGguf
from .mistral import uniform_windows
from .qwen3_moe import build_experts

GGUF_EXPERTS = {
    "block_sparse_moe.gate": "ffn_gate_inp",
    "block_sparse_moe.experts.{}.w1": "ffn_gate_exps",
    "block_sparse_moe.experts.{}.w3": "ffn_up_exps",
    "block_sparse_moe.experts.{}.w2": "ffn_down_exps",
}


class MixtralGguf(LlamaGguf):
    """llama.cpp stores it as a Llama that has experts."""

    layer_names = GGUF_ATTENTION | GGUF_EXPERTS
    biased = ()

    def own_fields(self) -> Fields:
        return {
            "num_local_experts": self.expert_count,
            "num_experts_per_tok": self.expert_used_count,
        }


class LocalExperts(Struct):
    """The fields of config.json about experts."""

    intermediate_size: Count
    num_local_experts: Count = 8
    num_experts: Count | None = None  # another name for the same
    num_experts_per_tok: Count = 2

    def spec(self) -> ExpertsSpec:
        count, top_k = self.num_experts or self.num_local_experts, self.num_experts_per_tok
        return ExpertsSpec(self.intermediate_size, count=count, top_k=top_k, normalize=True)


class MixtralConfig(LlamaConfig, frozen=True, kw_only=True):
    defaults: ClassVar[Fields] = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
    }
    gguf = MixtralGguf

    experts: ExpertsSpec

    @staticmethod
    def read_rope(fields: Fields) -> Rope:
        return only_rope(fields, rope_theta=1e6)

    @staticmethod
    def read_own(fields: Fields) -> Fields:
        experts = convert(fields, LocalExperts).spec()
        return {"windows": uniform_windows(fields), "attention_bias": False, "experts": experts}

    def mlp(self, layer: int) -> MlpSpec:
        return self.experts

    def mlp_module(self, build: Builder[X]) -> str:
        """As transformers 5 holds it in memory, or else as it is published."""
        return "mlp" if build.has("mlp.gate.weight") else "block_sparse_moe"

    def build_mlp(self, build: Builder[X], spec: MlpSpec) -> Op[X]:
        route = build.router("gate", self.experts)
        if build.has("experts.gate_up_proj"):
            mix = build_experts(build, self.experts)
        else:
            mix = build.experts(self.experts, "experts.{}.w1", "experts.{}.w3", "experts.{}.w2")
        return lambda x: mix(x, route(x))

    def kv_fingerprint_extras(self) -> str:
        experts = self.experts
        return super().kv_fingerprint_extras() + f" experts={experts.count} top_k={experts.top_k}"

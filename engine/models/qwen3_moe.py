"""The Qwen3-MoE architecture: Qwen3 with each token routed to a few of many small MLPs."""

from typing import ClassVar

from msgspec import Struct, convert
from msgspec.structs import replace

from .common.builder import UNSTEERED, Builder, Mix, Op, Steering, X
from .common.config import Count, Fields
from .common.specs import ExpertsSpec, MlpSpec
from .llama import GGUF_ATTENTION
from .qwen2 import QwenWindows
from .qwen3 import GGUF_QK_NORMS, Qwen3Config, Qwen3Gguf

GGUF_EXPERTS = {
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.{}.gate_proj": "ffn_gate_exps",
    "mlp.experts.{}.up_proj": "ffn_up_exps",
    "mlp.experts.{}.down_proj": "ffn_down_exps",
}


class Qwen3MoeGguf(Qwen3Gguf):
    name = "qwen3moe"
    layer_names = GGUF_ATTENTION | GGUF_QK_NORMS | GGUF_EXPERTS

    def own_fields(self) -> Fields:
        width = self.feed_forward_length // max(self.expert_used_count, 1)
        return {
            "num_experts": self.expert_count,
            "num_experts_per_tok": self.expert_used_count,
            "moe_intermediate_size": self.expert_feed_forward_length or width,
            "norm_topk_prob": True,
        }


class Routing(Struct):
    """The fields of config.json about experts."""

    num_hidden_layers: int
    num_experts: Count = 128
    num_local_experts: Count | None = None  # the same, as transformers 5 spells it
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def experts(self) -> ExpertsSpec:
        count, top_k = self.num_local_experts or self.num_experts, self.num_experts_per_tok
        width = self.moe_intermediate_size
        return ExpertsSpec(width, count=count, top_k=top_k, normalize=self.norm_topk_prob)

    def routed(self) -> tuple[bool, ...]:
        step, dense = self.decoder_sparse_step, self.mlp_only_layers or []
        return tuple((n + 1) % step == 0 and n not in dense for n in range(self.num_hidden_layers))


def build_experts(build: Builder[X], spec: ExpertsSpec, steering: Steering = UNSTEERED) -> Mix[X]:
    if build.has("experts.gate_up_proj") and not build.has("experts.0.up_proj.weight"):
        # As transformers 5 holds them in memory.
        return build.stacked_experts(spec, "experts.gate_up_proj", "experts.down_proj", steering)
    names = "experts.{}.gate_proj", "experts.{}.up_proj", "experts.{}.down_proj"
    return build.experts(spec, *names, steering)


class Qwen3MoeConfig(Qwen3Config, frozen=True, kw_only=True):
    defaults: ClassVar[Fields] = {
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
    }
    gguf = Qwen3MoeGguf

    experts: ExpertsSpec
    routed: tuple[bool, ...]  # for each layer, whether experts take the place of its MLP

    @staticmethod
    def read_own(fields: Fields) -> Fields:
        # All layers have the window or none has: transformers does not look at their types.
        windows = replace(convert(fields, QwenWindows), layer_types=None).of_layers_from(0)
        routing = convert(fields, Routing)
        return {"windows": windows, "experts": routing.experts(), "routed": routing.routed()}

    def mlp(self, layer: int) -> MlpSpec:
        return self.experts if self.routed[layer] else super().mlp(layer)

    def build_mlp(self, build: Builder[X], spec: MlpSpec) -> Op[X]:
        if not isinstance(spec, ExpertsSpec):
            return super().build_mlp(build, spec)
        route, mix = build.router("gate", spec), build_experts(build, spec)
        return lambda x: mix(x, route(x))

    def kv_fingerprint_extras(self) -> str:
        experts, routed = self.experts, "".join(f"{each:d}" for each in self.routed)
        return super().kv_fingerprint_extras() + (
            f" experts={experts.count} top_k={experts.top_k} expert_mlp={experts.width}"
            f" normalize={experts.normalize:d} routed={routed}"
        )

"""Qwen3.5-MoE's text model: Qwen3.5 with routed experts, and a shared one behind a gate."""

from dataclasses import replace
from typing import ClassVar

from msgspec import convert

from .common.builder import Builder, Op, X
from .common.config import Count, Fields
from .common.gguf import GgufArchitecture
from .common.specs import Channels, ExpertsSpec, MlpSpec, Table, Unsplit
from .qwen3_5 import Qwen35Config
from .qwen3_5_gguf import Qwen35MoeGguf
from .qwen3_moe import Routing, build_experts

EVERY_LAYER: Fields = {"decoder_sparse_step": 1, "mlp_only_layers": None}


class SharedRouting(Routing):
    shared_expert_intermediate_size: Count = 512

    def experts(self) -> ExpertsSpec:
        shared = MlpSpec(self.shared_expert_intermediate_size, "silu")
        return replace(super().experts(), shared=shared)


def read_with_experts(fields: Fields) -> Fields:
    routing = convert(fields, SharedRouting)
    experts = {"experts": routing.experts(), "routed": routing.routed()}
    return Qwen35Config.read_own(fields) | experts


class Qwen35MoeConfig(Qwen35Config, frozen=True, kw_only=True):
    defaults: ClassVar[Fields] = Qwen35Config.defaults | {
        "hidden_size": 2048,
        "intermediate_size": 512,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
    }
    understood: ClassVar[tuple[str, ...]] = ("shared_expert_intermediate_size",)
    gguf: ClassVar[type[GgufArchitecture] | None] = Qwen35MoeGguf

    experts: ExpertsSpec
    routed: tuple[bool, ...]  # for each layer, whether experts take the place of its MLP

    @staticmethod
    def read_own(fields: Fields) -> Fields:
        return read_with_experts(fields | EVERY_LAYER | {"norm_topk_prob": True})

    def mlp(self, layer: int) -> MlpSpec:
        return self.experts if self.routed[layer] else super().mlp(layer)

    def build_mlp(self, build: Builder[X], spec: MlpSpec) -> Op[X]:
        if not isinstance(spec, ExpertsSpec) or not spec.shared:
            return super().build_mlp(build, spec)
        route, mix, ops = build.router("gate", spec), build_experts(build, spec), build.arithmetic
        shared = super().build_mlp(build.at("shared_expert"), spec.shared)
        gate = build.router("shared_expert_gate", replace(spec, count=1, top_k=1))

        def mlp(x: X) -> X:
            always = ops.multiply(shared(x), ops.activate(gate(x), "sigmoid"))
            return ops.add(mix(x, route(x)), always)

        return mlp

    def further_weights(self) -> list[Channels | Table]:
        gates = [Unsplit(1, self.hidden_size) for _ in self.shared_experts]
        return [*super().further_weights(), *gates]

    def kv_fingerprint_extras(self) -> str:
        experts, routed = self.experts, "".join(f"{each:d}" for each in self.routed)
        return super().kv_fingerprint_extras() + (
            f" experts={experts.count} top_k={experts.top_k} expert_mlp={experts.width}"
            f" shared_mlp={experts.shared and experts.shared.width}"
            f" normalize={experts.normalize:d} routed={routed}"
        )

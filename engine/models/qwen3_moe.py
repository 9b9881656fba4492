"""The Qwen3-MoE architecture: Qwen3 with each token routed to a few of many small MLPs."""

from collections.abc import Callable
from typing import ClassVar

from msgspec import Struct, convert
from msgspec.structs import replace

from ..loading.builder import Builder
from ..loading.layers import X
from .common.config import Count, Fields, Mixture, ModelConfig
from .qwen2 import QwenWindows
from .qwen3 import Qwen3


class Routing(Struct):
    num_experts: Count = 128
    num_local_experts: Count | None = None  # the same, as transformers 5 spells it
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def mixture(self, num_layers: int) -> Mixture:
        count, step = self.num_local_experts or self.num_experts, self.decoder_sparse_step
        if self.num_experts_per_tok > count:
            raise ValueError(f"a token cannot take {self.num_experts_per_tok} of {count} experts")
        dense = self.mlp_only_layers or []
        return Mixture(
            count=count,
            top_k=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            normalize=self.norm_topk_prob,
            layers=tuple(n for n in range(step - 1, num_layers, step) if n not in dense),
        )


class Qwen3Moe(Qwen3[X]):
    defaults: ClassVar[Fields] = {
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
    }

    @staticmethod
    def configure(config: ModelConfig, fields: Fields) -> ModelConfig:
        # All layers have the window or none has: transformers does not look at their types.
        windows = replace(convert(fields, QwenWindows), layer_types=None)
        return replace(
            config,
            windows=windows.of_layers_from(0),
            mixture=convert(fields, Routing).mixture(config.num_hidden_layers),
        )

    def mlp(self, build: Builder[X], name: str, layer: int) -> Callable[[X], X]:
        mixture = build.config.mixture
        if mixture and layer in mixture.layers:
            return build.experts(name, mixture)
        return super().mlp(build, name, layer)

"""The Qwen3-Next architecture: Qwen3.5-MoE, with a delta net's projections stored by key head."""

from typing import ClassVar

from .common.builder import Builder, Source, X
from .common.config import Fields
from .common.specs import DeltaSpec
from .qwen3_5 import interleaved, qkv_parts
from .qwen3_5_gguf import Qwen3NextGguf
from .qwen3_5_moe import Qwen35MoeConfig, read_with_experts


class Qwen3NextConfig(Qwen35MoeConfig, frozen=True):
    defaults: ClassVar[Fields] = Qwen35MoeConfig.defaults | {
        "vocab_size": 151936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_experts": 512,
        "num_experts_per_tok": 10,
    }
    gguf = Qwen3NextGguf
    read_own = staticmethod(read_with_experts)

    def delta_inputs(self, build: Builder[X], spec: DeltaSpec) -> list[Source]:
        heads, keys, values = spec.num_key_heads, spec.key_dim, spec.group * spec.value_dim
        b, a = interleaved("in_proj_ba", heads, [spec.group, spec.group])
        if build.has("in_proj_z.weight"):  # GGUF has taken the larger matrix apart
            return [*qkv_parts(spec), "in_proj_z", b, a]
        return [*interleaved("in_proj_qkvz", heads, [keys, keys, values, values]), b, a]

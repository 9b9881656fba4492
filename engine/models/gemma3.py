"""Gemma 3's text model: Gemma 2 with norms on queries and keys in place of caps, and two ropes."""

from dataclasses import replace
from typing import ClassVar

from msgspec import convert

from .common.config import Count, Fields
from .common.gguf import GgufArchitecture
from .common.rope import Positive, Rope
from .common.specs import AttentionSpec
from .common.windows import Windows
from .gemma2 import Gemma2Config, Gemma2Gguf, GemmaGguf
from .gemma3_ropes import global_rope, local_rope
from .qwen3 import GGUF_QK_NORMS

WINDOW_PATTERN = 6  # the last layer of every so many is global


class Gemma3Gguf(GemmaGguf):
    name = "gemma3"
    layer_names = Gemma2Gguf.layer_names | GGUF_QK_NORMS
    usual_pattern = WINDOW_PATTERN
    layers_of_27b = 62

    def own_fields(self) -> Fields:
        return super().own_fields() | {"rope_local_base_freq": self.window_theta}


class Gemma3Fields(Windows, kw_only=True):
    sliding_window_pattern: Count = WINDOW_PATTERN
    query_pre_attn_scalar: Positive = 256


class Gemma3Config(Gemma2Config, frozen=True, kw_only=True):
    # A multimodal config omits whatever equals these.
    defaults: ClassVar[Fields] = Gemma2Config.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }
    understood: ClassVar[tuple[str, ...]] = ()
    gguf: ClassVar[type[GgufArchitecture] | None] = Gemma3Gguf

    local_rope: Rope  # of the layers that have a window

    @staticmethod
    def read_rope(fields: Fields) -> Rope:
        return global_rope(fields)

    @staticmethod
    def read_own(fields: Fields) -> Fields:
        own = convert(fields, Gemma3Fields)
        return {
            "windows": own.of_layers(lambda layer: (layer + 1) % own.sliding_window_pattern > 0),
            "local_rope": local_rope(fields),
            "score_divisor": own.query_pre_attn_scalar,
        }

    def attention(self, layer: int) -> AttentionSpec:
        spec = super().attention(layer)
        rope = self.local_rope if spec.cache.window else self.rope
        return replace(spec, rope=rope, qk_norm=self.norm)

    def ropes(self) -> dict[str, Rope]:
        return {"": self.rope, "local": self.local_rope}

"""The Qwen2 architecture, which is Qwen2.5's too: Llama with biases on queries, keys and values."""

from dataclasses import replace
from typing import ClassVar

from msgspec import convert

from .common.config import Fields
from .common.gguf import GgufArchitecture
from .common.specs import AttentionSpec
from .common.windows import Windows
from .llama import GGUF_ATTENTION, GGUF_MLP, LlamaConfig


class QwenWindows(Windows, kw_only=True):
    use_sliding_window: bool | None = False
    max_window_layers: int | None = 28  # despite its name, the first layer that has a window

    def __post_init__(self) -> None:
        if not self.use_sliding_window:
            self.sliding_window = None

    def of_late_layers(self) -> tuple[int | None, ...]:
        return self.of_layers_from(self.max_window_layers or 0)


class Qwen2Gguf(GgufArchitecture):
    name = "qwen2"
    layer_names = GGUF_ATTENTION | GGUF_MLP
    biased = ("attn_q", "attn_k", "attn_v")


class Qwen2Config(LlamaConfig, frozen=True):
    defaults: ClassVar[Fields] = {"max_position_embeddings": 32768}
    gguf = Qwen2Gguf

    @staticmethod
    def read_own(fields: Fields) -> Fields:
        # Some conversions set attention_bias to mean q, k and v. The output never has a bias.
        return {"windows": convert(fields, QwenWindows).of_late_layers(), "attention_bias": False}

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), qkv_bias=True)

"""The Qwen2 architecture, which is Qwen2.5's too: Llama with biases on queries, keys and values."""

from typing import ClassVar

from msgspec import convert
from msgspec.structs import replace

from ..loading.layers import X
from .common.config import Fields, ModelConfig
from .common.windows import Windows
from .llama import Llama


class QwenWindows(Windows, kw_only=True):
    use_sliding_window: bool | None = False
    max_window_layers: int | None = 28  # despite its name, the first layer that has a window

    def __post_init__(self) -> None:
        if not self.use_sliding_window:
            self.sliding_window = None

    def of_late_layers(self) -> tuple[int | None, ...]:
        return self.of_layers_from(self.max_window_layers or 0)


class Qwen2(Llama[X]):
    defaults: ClassVar[Fields] = {"max_position_embeddings": 32768}
    qkv_bias = True

    @staticmethod
    def configure(config: ModelConfig, fields: Fields) -> ModelConfig:
        windows = convert(fields, QwenWindows).of_late_layers()
        # Some conversions set attention_bias to mean q, k and v. The output never has a bias.
        return replace(config, windows=windows, attention_bias=False)

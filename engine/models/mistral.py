"""The Mistral architecture: Llama with attention to a sliding window."""

from typing import ClassVar

from msgspec import convert
from msgspec.structs import replace

from ..loading.layers import X
from .common.config import Fields, ModelConfig
from .common.windows import Windows
from .llama import Llama


class Mistral(Llama[X]):
    defaults: ClassVar[Fields] = {"num_key_value_heads": 8, "max_position_embeddings": 131072}

    @staticmethod
    def configure(config: ModelConfig, fields: Fields) -> ModelConfig:
        windows = convert(fields, Windows).of_layers_from(0)
        return replace(config, windows=windows, attention_bias=False)  # whatever the field says

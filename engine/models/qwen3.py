"""The Qwen3 architecture: Llama with an RMS norm on each head's queries and keys."""

from typing import ClassVar

from msgspec import convert
from msgspec.structs import replace

from ..loading.layers import X
from .common.config import Fields, ModelConfig
from .llama import Llama
from .qwen2 import QwenWindows


class Qwen3(Llama[X]):
    defaults: ClassVar[Fields] = {"head_dim": 128, "max_position_embeddings": 32768}
    qk_norm = True

    @staticmethod
    def configure(config: ModelConfig, fields: Fields) -> ModelConfig:
        return replace(config, windows=convert(fields, QwenWindows).of_late_layers())

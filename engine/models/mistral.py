"""The Mistral architecture: Llama with attention to a sliding window."""

from typing import ClassVar

from msgspec import convert
from msgspec.structs import replace

from .common.config import Fields
from .common.windows import Windows
from .llama import LlamaConfig


class MistralConfig(LlamaConfig, frozen=True):
    defaults: ClassVar[Fields] = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
    gguf = None  # llama.cpp stores it as a Llama

    @staticmethod
    def read_own(fields: Fields) -> Fields:
        windows = convert(fields, Windows).of_layers_from(0)
        return {"windows": windows, "attention_bias": False}  # whatever the field says


def uniform_windows(fields: Fields) -> tuple[int | None, ...]:
    """For Mistral's kin, in which all layers have the window or none has, whatever their types."""
    stated = convert({"sliding_window": None} | fields, Windows)
    return replace(stated, layer_types=None).of_layers_from(0)

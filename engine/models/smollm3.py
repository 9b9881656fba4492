"""The SmolLM3 architecture: Llama with no rope in every fourth layer."""

from dataclasses import replace
from typing import ClassVar

from msgspec import convert

from .common.config import Count, Fields
from .common.rope import Rope, only_rope
from .common.specs import AttentionSpec
from .common.windows import Windows
from .llama import LlamaConfig, LlamaGguf


class SmolLm3Gguf(LlamaGguf):
    name = "smollm3"


class SmolLm3Fields(Windows, kw_only=True):
    sliding_window: Count | None = None
    use_sliding_window: bool = False  # in the layers that have no rope
    no_rope_layers: list[int] | None = None  # despite its name, 1 for each layer that has one
    no_rope_layer_interval: Count = 4

    def rotary(self) -> tuple[bool, ...]:
        count, stated = self.num_hidden_layers, self.no_rope_layers
        if stated is None:
            return tuple((n + 1) % self.no_rope_layer_interval > 0 for n in range(count))
        if len(stated) < count:
            raise ValueError(f"no_rope_layers has {len(stated)} entries for {count} layers")
        return tuple(map(bool, stated[:count]))


class SmolLm3Config(LlamaConfig, frozen=True, kw_only=True):
    defaults: ClassVar[Fields] = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
    }
    understood = ("no_rope_layers", "no_rope_layer_interval")
    gguf = SmolLm3Gguf

    rotary: tuple[bool, ...]  # for each layer, whether it has the rope

    @staticmethod
    def read_rope(fields: Fields) -> Rope:
        return only_rope(fields, rope_theta=2e6)

    @staticmethod
    def read_own(fields: Fields) -> Fields:
        own = convert(fields, SmolLm3Fields)
        rotary, has_window = own.rotary(), own.use_sliding_window and bool(own.sliding_window)
        windows = own.of_layers(lambda layer: has_window and not rotary[layer])
        return LlamaConfig.read_own(fields) | {"rotary": rotary, "windows": windows}

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), rope=self.rope if self.rotary[layer] else None)

    def kv_fingerprint_extras(self) -> str:
        rotary = "".join(f"{each:d}" for each in self.rotary)
        return super().kv_fingerprint_extras() + f" rotary={rotary}"

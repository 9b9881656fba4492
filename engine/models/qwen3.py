"""The Qwen3 architecture: Llama with an RMS norm on each head's queries and keys."""

from dataclasses import replace
from typing import ClassVar

from msgspec import convert

from .common.config import Fields
from .common.gguf import GgufArchitecture
from .common.specs import AttentionSpec, NormSpec
from .llama import GGUF_ATTENTION, GGUF_MLP, LlamaConfig, LlamaGguf
from .qwen2 import QwenWindows

GGUF_QK_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}


class Qwen3Gguf(GgufArchitecture):
    name = "qwen3"
    layer_names = GGUF_ATTENTION | GGUF_QK_NORMS | GGUF_MLP
    biased = LlamaGguf.biased


class Qwen3Config(LlamaConfig, frozen=True):
    defaults: ClassVar[Fields] = {"head_dim": 128, "max_position_embeddings": 32768}
    gguf = Qwen3Gguf

    @staticmethod
    def read_own(fields: Fields) -> Fields:
        return {"windows": convert(fields, QwenWindows).of_late_layers()}

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), qk_norm=NormSpec(self.rms_norm_eps))

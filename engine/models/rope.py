"""Rotary position embedding: the frequency at which each pair of a head's channels turns."""

import math
from typing import Annotated, ClassVar

import torch
from msgspec import Meta, Struct

Positive = Annotated[float, Meta(gt=0)]


class Rope(Struct, frozen=True, kw_only=True):
    """Channel i pairs with channel i + head_dim / 2."""

    TYPES: ClassVar = ("default", "linear", "llama3")

    rope_type: str
    rope_theta: Positive
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Positive = 8192

    def frequencies(self, head_dim: int) -> torch.Tensor:
        """Radians per position, float32 [head_dim / 2]."""
        plain = 1.0 / self.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
        if self.rope_type == "linear":
            return plain / self.factor
        if self.rope_type == "llama3":
            # Channels that turn often within the trained context stay; slow ones are stretched.
            turns = self.original_max_position_embeddings * plain / (2 * math.pi)
            kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
            return torch.lerp(plain / self.factor, plain, kept.clamp(0, 1))
        return plain

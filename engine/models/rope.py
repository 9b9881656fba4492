"""Rotary position embedding: the frequency at which each pair of a head's channels turns."""

import math
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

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

    def frequencies(self, head_dim: int) -> NDArray[np.float32]:
        """Radians per position, [head_dim / 2]."""
        speeds = self.rope_theta ** (-np.arange(0, head_dim, 2) / head_dim)
        if self.rope_type == "linear":
            speeds /= self.factor
        elif self.rope_type == "llama3":
            # Channels that turn often within the trained context stay; slow ones are stretched.
            turns = self.original_max_position_embeddings * speeds / (2 * math.pi)
            edges = [self.low_freq_factor, self.high_freq_factor]
            speeds *= np.interp(turns, edges, [1 / self.factor, 1])
        return speeds.astype(np.float32)

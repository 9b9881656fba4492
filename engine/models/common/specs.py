"""The description of each part of a layer, which a family makes from its config.

Sizes are those of the whole model. Sharding, the memory plan and the back ends read only these.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...cache.spec import CacheSpec
from .rope import Rope

Gate = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True, slots=True)
class NormSpec:
    """x / rms(x) * (offset + weight)."""

    eps: float
    offset: float = 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionSpec:
    layer: int
    num_heads: int
    cache: CacheSpec  # the KV heads, their size and the window
    rope: Rope
    scale: float  # of the scores
    qk_norm: NormSpec | None = None  # of each head's query and key, before they are rotated
    qkv_bias: bool = False
    out_bias: bool = False


@dataclass(frozen=True, slots=True)
class MlpSpec:
    """down(gate_function(gate(x)) * up(x))."""

    width: int
    gate: Gate


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertsSpec(MlpSpec):
    """`count` MLPs, of which a softmax router picks and weighs `top_k` for each token."""

    gate: Literal["silu"] = "silu"  # the only one that the kernels for experts have
    count: int
    top_k: int
    normalize: bool  # whether the chosen experts' weights are scaled to add up to 1


class QueryHeads(NamedTuple):
    attention: AttentionSpec


class KvHeads(NamedTuple):
    attention: AttentionSpec


# The inner side of a projection. It gives the width, and where ranks may divide it.
Channels = QueryHeads | KvHeads | MlpSpec

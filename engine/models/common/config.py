"""A model's shape, the same whichever family and file it comes from."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from ...loading.layers import Gate
from .rope import Rope

Count = Annotated[int, Meta(gt=0, lt=2**31)]  # the back ends count in 32 bits
Fields = dict[str, Any]  # as in config.json


class Mixture(Struct, frozen=True, kw_only=True):
    """Experts, which take the place of the MLP in some layers."""

    count: int
    top_k: int
    width: int
    normalize: bool
    layers: tuple[int, ...]


class Shared(Struct, frozen=True, kw_only=True):
    """The fields that all families have, under their config.json names."""

    model_type: str
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Annotated[int, Meta(gt=0, le=4096)]
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Annotated[int, Meta(gt=0, le=4096, multiple_of=2)]
    rope: Rope
    max_position_embeddings: Count = 2048
    rms_norm_eps: Annotated[float, Meta(gt=0, le=1)] = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False


class ModelConfig(Shared, frozen=True, kw_only=True):
    """Each family derives these from fields of its own."""

    windows: tuple[int | None, ...] = ()  # one for each layer, or none at all
    local_rope: Rope | None = None  # in place of `rope`, in the layers that have a window
    score_divisor: float | None = None  # in place of head_dim, under the root that scales scores
    gate: Gate = "silu"  # of the MLPs
    mixture: Mixture | None = None

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def rope_of(self, layer: int) -> Rope:
        return self.local_rope if self.local_rope and self.window(layer) else self.rope

    def score_scale(self, layer: int) -> float:
        plain: float = (self.score_divisor or self.head_dim) ** -0.5
        return plain * self.rope_of(layer).magnitude ** 2  # once for queries, once for keys

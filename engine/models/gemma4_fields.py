"""Reads Gemma 4's config.json, as it is published and as transformers writes it again."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, convert

from ..cache.spec import CacheSpec
from .common.config import Count, Fields
from .common.rope import Rope
from .common.specs import ExpertsSpec, Table
from .common.windows import Windows
from .gemma2 import Cap, Gemma2Config
from .gemma3 import WINDOW_PATTERN
from .gemma3_ropes import read_gemma_rope

HeadSize = Annotated[int, Meta(gt=0, le=4096, multiple_of=2)]
CountOrZero = Annotated[int, Meta(ge=0, lt=2**31)]
DEFAULTS = Gemma2Config.defaults | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
}
UNIFIED_DEFAULTS = DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
DEFAULT_ROPES: Fields = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
UNDERSTOOD = (
    "final_logit_softcapping",
    "num_kv_shared_layers",
    "per_layer_config",
    "use_bidirectional_attention",
)


class LayerFields(Struct, forbid_unknown_fields=True):
    """An entry of per_layer_config."""

    num_key_value_heads: Count | None = None
    head_dim: HeadSize | None = None


class Gemma4Fields(Windows, kw_only=True):
    vocab_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    final_logit_softcapping: Cap | None = None
    use_bidirectional_attention: Literal["vision", "all"] | None = None
    global_head_dim: HeadSize = 512
    num_global_key_value_heads: Count | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: CountOrZero = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: CountOrZero | None = 262144  # None: as many as vocab_size
    hidden_size_per_layer_input: CountOrZero | None
    enable_moe_block: bool = False
    num_experts: CountOrZero | None = None
    top_k_experts: CountOrZero | None = None
    moe_intermediate_size: CountOrZero | None = None

    def __post_init__(self) -> None:
        if self.use_bidirectional_attention == "all":
            raise ValueError("bidirectional attention between text tokens is not supported")
        if self.layer_types:  # as in transformers
            self.layer_types = [*self.layer_types[:-1], "full_attention"]

    def windows(self) -> tuple[int | None, ...]:
        count = self.num_hidden_layers
        return self.of_layers(lambda layer: layer + 1 < count and (layer + 1) % WINDOW_PATTERN > 0)

    def caches(self, overrides: dict[int, LayerFields] | None) -> list[CacheSpec]:
        """Each layer's. Without `overrides`, the published fields describe the global layers."""
        windows = self.windows() or (None,) * self.num_hidden_layers
        if overrides is None:
            heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            wide = LayerFields(heads, self.global_head_dim)
            overrides = {layer: wide for layer, window in enumerate(windows) if not window}
        if strays := overrides.keys() - range(len(windows)):
            raise ValueError(f"per_layer_config names layer {min(strays)} of {len(windows)}")
        caches = []
        for layer, window in enumerate(windows):
            own = overrides.get(layer, LayerFields())
            heads = own.num_key_value_heads or self.num_key_value_heads
            if self.num_attention_heads % heads:
                raise ValueError(f"{self.num_attention_heads} heads cannot share {heads} KV heads")
            caches.append(CacheSpec(heads, own.head_dim or self.head_dim, window))
        if len(set(caches)) > len(set(windows)):
            raise ValueError("layers of one type differ in their heads, which is not supported")
        return caches

    def layer_embeddings(self) -> Table | None:
        size = self.vocab_size_per_layer_input or self.vocab_size
        width = self.hidden_size_per_layer_input
        if width and size < self.vocab_size:
            raise ValueError(
                f"vocab_size_per_layer_input covers {size} of {self.vocab_size} tokens"
            )
        return Table(size, width) if width else None

    def experts(self) -> ExpertsSpec | None:
        count, top_k, width = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        if not self.enable_moe_block:
            return None
        if not (count and top_k and width):
            raise ValueError("experts need num_experts, top_k_experts and moe_intermediate_size")
        return ExpertsSpec(width, gate="gelu_tanh", count=count, top_k=top_k, normalize=True)


def read_attributes(fields: Fields) -> Fields:
    """Those of `Gemma4Config`."""
    own, overrides = convert(fields, Gemma4Fields), None
    if "per_layer_config" in fields:  # even an empty one takes the published fields' place
        stated = convert(fields["per_layer_config"] or {}, dict[str, LayerFields])
        overrides = {int(layer): each for layer, each in stated.items()}
    caches, num_shared = own.caches(overrides), own.num_kv_shared_layers
    storing = caches[: max(len(caches) - num_shared, 0)]
    if set(storing) != set(caches):
        raise ValueError(f"with {num_shared} layers that share KV, one type of layer stores none")
    local = next((cache for cache in caches if cache.window), caches[-1])
    return {
        "windows": own.windows(),
        "num_key_value_heads": local.num_kv_heads,
        "head_dim": local.head_dim,
        "local_rope": rope_of(fields, "sliding_attention" if local.window else "full_attention"),
        "global_cache": caches[-1],
        "global_values_are_keys": own.attention_k_eq_v,
        "num_storing_layers": len(storing),
        "late_mlp_width": own.intermediate_size * (2 if own.use_double_wide_mlp else 1),
        "layer_embeddings": own.layer_embeddings(),
        "experts": own.experts(),
        "logit_cap": own.final_logit_softcapping or 0.0,
    }


def rope_of(fields: Fields, layer_type: str) -> Rope:
    if fields.get("rope_scaling"):
        raise ValueError("on Gemma 4, rope_scaling belongs in rope_parameters, by type of layer")
    own = dict(dict(fields.get("rope_parameters") or DEFAULT_ROPES).get(layer_type) or {})
    theta = convert(fields.get("rope_theta"), float | None) or own.get("rope_theta")
    if not own or not theta:
        raise ValueError(f"rope_parameters has no rope_theta under {layer_type}")
    return read_gemma_rope(own, fields, theta)

"""What every family's config provides, whichever file it comes from."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

from msgspec import Meta, Struct

from ...cache.spec import CacheSpec, KvLayout, count_window_tables
from .builder import Builder, CausalLM, X
from .gguf import GgufArchitecture
from .rope import Rope, only_rope
from .specs import (
    AttentionSpec,
    Channels,
    ConvolutionSpec,
    DeltaSpec,
    ExpertsSpec,
    IndexerSpec,
    MlpSpec,
    NgramSpec,
    Table,
)

Count = Annotated[int, Meta(gt=0, lt=2**31)]  # the back ends count in 32 bits
Fields = dict[str, Any]  # as in config.json


class SharedFields(Struct, frozen=True, kw_only=True):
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


class ModelConfig(SharedFields, frozen=True, kw_only=True, dict=True):
    """A family subclasses this, and writes at least `attention`, `mlp` and `model`."""

    defaults: ClassVar[Fields] = {}  # of the fields that config.json leaves out
    activation_field: ClassVar[str] = "hidden_act"
    activations: ClassVar[tuple[str, ...]] = ("silu", "swish")  # the names of the one that runs
    partial_rotary: ClassVar[bool] = False  # whether its rope may leave a head's last channels out
    # Fields that other families refuse, and that this one computes or knows to have no effect.
    understood: ClassVar[tuple[str, ...]] = ()
    gguf: ClassVar[type[GgufArchitecture] | None] = None

    windows: tuple[int | None, ...] = ()  # one for each layer, or none at all

    @staticmethod
    def read_rope(fields: Fields) -> Rope:
        return only_rope(fields)

    @staticmethod
    def read_own(fields: Fields) -> Fields:
        """The attributes that this family adds or overrides. Raises ValueError on bad `fields`."""
        return {}

    def for_context(self, length: int | None) -> Self:
        """The model that serves sequences of up to `length` tokens, if the operator named one."""
        return self

    def attention(self, layer: int) -> AttentionSpec:
        raise NotImplementedError

    def mixer(self, layer: int) -> AttentionSpec | DeltaSpec:
        """What lets a layer's tokens see earlier ones."""
        return self.attention(layer)

    def mlp(self, layer: int) -> MlpSpec:
        raise NotImplementedError

    def model(self, build: Builder[X]) -> CausalLM[X]:
        raise NotImplementedError

    def further_weights(self) -> list[Channels | Table]:
        """For the memory plan: the matrices beyond the mixers, the MLPs and the vocabulary's."""
        return []

    def ropes(self) -> dict[str, Rope]:
        """All that the layers use, by their labels in the fingerprint."""
        return {"": self.rope}

    def kv_fingerprint_extras(self) -> str:
        """For the fingerprint: all that changes the KV, beyond the shared fields and the ropes."""
        if not self.windows:
            return ""
        sliding = "".join("1" if window else "0" for window in self.windows)
        return f" window={max(filter(None, self.windows))} sliding={sliding}"

    def cache(self, layer: int) -> CacheSpec:
        window = self.windows[layer] if self.windows else None
        return CacheSpec(self.num_key_value_heads, self.head_dim, window)

    @cached_property
    def mixers(self) -> list[AttentionSpec | DeltaSpec]:
        return [self.mixer(layer) for layer in range(self.num_hidden_layers)]

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [spec for spec in self.mixers if isinstance(spec, AttentionSpec)]

    @property
    def cached_attentions(self) -> list[AttentionSpec]:
        """One for each of the first of `KvLayout.layers`."""
        return [spec for spec in self.attentions if spec.kv_source is None]

    @property
    def indexers(self) -> dict[int, IndexerSpec]:
        """By layer. Theirs are the rest of `KvLayout.layers`, which every rank has whole."""
        return {spec.layer: spec.indexer for spec in self.attentions if spec.indexer}

    @property
    def recurrences(self) -> list[DeltaSpec]:
        """One for each of the first of `KvLayout.states`."""
        return [spec for spec in self.mixers if isinstance(spec, DeltaSpec)]

    @property
    def histories(self) -> list[NgramSpec | ConvolutionSpec]:
        """One for each of the rest of `KvLayout.states`, which every rank has whole."""
        return []

    @property
    def residual_width(self) -> int:
        return self.hidden_size

    @cached_property
    def mlps(self) -> list[MlpSpec]:
        return [self.mlp(layer) for layer in range(self.num_hidden_layers)]

    @property
    def shared_experts(self) -> list[MlpSpec]:
        return [mlp.shared for mlp in self.mlps if isinstance(mlp, ExpertsSpec) and mlp.shared]

    @property
    def kv_layout(self) -> KvLayout:
        caches = tuple(spec.cache for spec in self.cached_attentions)
        caches += tuple(spec.cache for spec in self.indexers.values())
        states = tuple(spec.state for spec in self.recurrences)
        states += tuple(spec.state for spec in self.histories)
        return KvLayout(caches, states, 0 if states else count_window_tables(caches))

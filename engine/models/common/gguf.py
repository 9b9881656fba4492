"""How a family is stored in a GGUF file, which is llama.cpp's format."""

from typing import Annotated, Any, ClassVar, Protocol

import numpy as np
from msgspec import Meta, Struct, field
from numpy.typing import NDArray

Size = Annotated[int, Meta(gt=0, le=2**24)]
Sizes = Size | Annotated[list[Size], Meta(min_length=1)]  # for all layers, or for each


class Tensors(Protocol):
    """A file's tensors, by GGUF's names."""

    def __contains__(self, name: str) -> bool: ...

    def numbers(self, name: str) -> list[float]:
        """Those of a small tensor."""
        ...


class GgufArchitecture(Struct, kw_only=True):
    """A family subclasses this. The fields are the metadata's keys under the architecture's name.

    A file with a key or a tensor that its class does not name is refused.
    """

    name: ClassVar[str]  # the value of general.architecture
    # GGUF's names for modules, by those in safetensors. {} stands for an expert's number.
    outer_names: ClassVar[dict[str, str]] = {
        "model.embed_tokens": "token_embd",
        "model.norm": "output_norm",
        "lm_head": "output",
    }
    layer_names: ClassVar[dict[str, str]]
    biased: ClassVar[tuple[str, ...]] = ()  # those of a layer that may have a bias
    # The whole names of a layer's tensors that are not a module's weight or bias in both formats.
    tensor_names: ClassVar[dict[str, str]] = {}
    row_table: ClassVar[str | None] = None  # the module that holds the n-gram embeddings
    unused_keys: ClassVar[tuple[str, ...]] = ()  # that change nothing in this architecture
    varies_by_layer: ClassVar[bool] = False  # it reads the lists in `widths` and `kv_head_counts`
    reads_own_rope: ClassVar[bool] = False  # it states the rope's scaling and extent, or refuses
    rope_tensors: ClassVar[tuple[str, ...]] = ("rope_freqs.weight",)

    block_count: Annotated[int, Meta(gt=0, le=4096)]
    draft_layers: Annotated[int, Meta(ge=0)] = field(name="nextn_predict_layers", default=0)
    context_length: Annotated[int, Meta(gt=0)]
    embedding_length: Size
    widths: Sizes | None = field(name="feed_forward_length", default=None)
    heads: Size = field(name="attention.head_count")
    kv_head_counts: Sizes | None = field(name="attention.head_count_kv", default=None)
    key_length: Size | None = field(name="attention.key_length", default=None)
    value_length: Size | None = field(name="attention.value_length", default=None)
    eps: float = field(name="attention.layer_norm_rms_epsilon")
    causal: bool = field(name="attention.causal", default=True)
    # As in llama.cpp, an architecture without windows passes these over.
    window: int = field(name="attention.sliding_window", default=0)
    window_pattern: Size | list[bool] | None = field(
        name="attention.sliding_window_pattern", default=None
    )
    window_theta: float = field(name="rope.freq_base_swa", default=10000.0)
    expert_count: int = 0
    expert_used_count: int = 0
    expert_feed_forward_length: int = 0
    rotated: Size | None = field(name="rope.dimension_count", default=None)
    theta: float = field(name="rope.freq_base", default=10000.0)
    scaling: str = field(name="rope.scaling.type", default="linear")
    factor: float = field(name="rope.scaling.factor", default=0.0)
    old_factor: float = field(name="rope.scale_linear", default=0.0)
    original_length: int = field(name="rope.scaling.original_context_length", default=0)
    gain: float = field(name="rope.scaling.attn_factor", default=1.0)

    @classmethod
    def has_experts(cls) -> bool:
        return any("_exps" in name for name in (cls.layer_names | cls.tensor_names).values())

    @property
    def num_layers(self) -> int:
        """The last blocks may only draft tokens, and are passed over."""
        return self.block_count - self.draft_layers

    @property
    def feed_forward_length(self) -> int:
        return _first(self.widths or self.expert_feed_forward_length)

    @property
    def kv_heads(self) -> int:
        return _first(self.kv_head_counts or self.heads)

    @property
    def head_dim(self) -> int:
        return self.key_length or self.embedding_length // self.heads

    def layer_types(self, usual_pattern: int) -> list[str]:
        """As config.json lists them. A number says that the last of every so many is global."""
        slides = usual_pattern if self.window_pattern is None else self.window_pattern
        if isinstance(slides, int):
            slides = [(layer + 1) % slides > 0 for layer in range(self.num_layers)]
        return ["sliding_attention" if self.window and one else "full_attention" for one in slides]

    def yarn_fields(self) -> dict[str, Any]:
        """What this architecture's YaRN has beyond a factor and an original context."""
        return {}

    def own_fields(self) -> dict[str, Any]:
        """What this family's config.json would say, beyond the fields that all families have.

        Raises ValueError on metadata that no such file can state.
        """
        return {}

    def implied_fields(self, tensors: Tensors) -> dict[str, Any]:
        """Like `own_fields`, for what only the tensors tell."""
        return {}

    def row_order(self, tensor: str, num_rows: int) -> NDArray[np.intp] | None:
        """Undoes the converter's reordering of a tensor, which is named as in safetensors."""
        return None

    def restore(self, tensor: str, values: NDArray[Any]) -> NDArray[Any]:
        """Undoes the converter's arithmetic on a small tensor, such as a norm's weight."""
        return values


def _first(sizes: int | list[int]) -> int:
    return sizes if isinstance(sizes, int) else sizes[0]

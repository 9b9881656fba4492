"""What a model keeps for each token. All shapes and sizes of KV are derived from here.

Another kind of cache, such as a recurrent state or another layer's KV, is a further kind of
`CacheSpec`, which `KvLayout` then counts for the memory plan, the back ends and the files.
"""

from dataclasses import dataclass
from math import prod


@dataclass(frozen=True, slots=True)
class CacheSpec:
    """One layer's cache: a key and a value for each KV head and token."""

    num_kv_heads: int
    head_dim: int
    window: int | None = None  # a token sees this many keys, its own included; None: all

    @property
    def token_shape(self) -> tuple[int, int, int]:
        return 2, self.num_kv_heads, self.head_dim


@dataclass(frozen=True, slots=True)
class KvLayout:
    """The caches of all layers, for the whole model or for one rank's heads."""

    layers: tuple[CacheSpec, ...]

    @property
    def token_shape(self) -> tuple[int, int, int, int]:
        """[layers, keys or values, kv_heads, head_dim]. Pools and files need all layers alike."""
        (shape,) = {layer.token_shape for layer in self.layers}
        return len(self.layers), *shape

    @property
    def windows(self) -> frozenset[int | None]:
        return frozenset(layer.window for layer in self.layers)

    @property
    def num_vectors(self) -> int:
        """The keys and values of one token, each a head long."""
        return sum(prod(layer.token_shape[:-1]) for layer in self.layers)

    @property
    def num_values(self) -> int:
        """The numbers in one token's KV."""
        return sum(prod(layer.token_shape) for layer in self.layers)

    def token_bytes(self, value_bytes: int) -> int:
        return self.num_values * value_bytes

"""What a model keeps of a sequence. All shapes and sizes of KV and of state are derived from here.

The pool's pages are all of one size, and a page holds one of three things:

- the KV of `page_size` tokens in the layers of page table 0, which see the whole context;
- their KV in the layers of one window table, which is needed only while it is within the window;
- a piece of a snapshot, which is a copy of the recurrent layers' state after some token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

STATE_BYTES = 4  # of a number in a state, which is float32 everywhere


@dataclass(frozen=True, slots=True)
class CacheSpec:
    """One layer's cache: a key and a value for each KV head and token."""

    num_kv_heads: int
    head_dim: int
    window: int | None = None  # a token sees this many keys, its own included; None: all

    @property
    def token_shape(self) -> tuple[int, int, int]:
        return 2, self.num_kv_heads, self.head_dim

    @property
    def num_values(self) -> int:
        return 2 * self.num_kv_heads * self.head_dim


@dataclass(frozen=True, slots=True)
class StateSpec:
    """One recurrent layer's state, which is as large after any number of tokens."""

    num_heads: int  # the parts into which ranks may divide it
    head_values: int

    @property
    def num_values(self) -> int:
        return self.num_heads * self.head_values


class Place(NamedTuple):
    """Where a layer's KV lies: through which page table, and how far into a page."""

    table: int
    offset: int


@dataclass(frozen=True, slots=True)
class KvLayout:
    """The caches and states of all layers, for the whole model or for one rank's heads."""

    layers: tuple[CacheSpec, ...]  # those that store KV
    states: tuple[StateSpec, ...] = ()
    num_window_tables: int = 0  # without any, layers that have a window are in table 0 too

    @property
    def tables(self) -> list[int]:
        """Each layer's page table. Layers with a window fill the window tables in order."""
        count = self.num_window_tables
        sliding = [n for n, layer in enumerate(self.layers) if layer.window] if count else []
        tables = {n: 1 + rank * count // len(sliding) for rank, n in enumerate(sliding)}
        return [tables.get(n, 0) for n in range(len(self.layers))]

    def places(self, size_of: Callable[[CacheSpec], int]) -> tuple[list[Place], int]:
        """Each layer's place and the size of a page, given what a layer takes of one."""
        ends, places = [0] * (1 + self.num_window_tables), []
        for layer, table in zip(self.layers, self.tables, strict=True):
            places.append(Place(table, ends[table]))
            ends[table] += size_of(layer)
        return places, max(ends)

    @property
    def page_values(self) -> int:
        """The numbers that a page has room for, for each of its tokens."""
        return self.places(lambda layer: layer.num_values)[1]

    @property
    def full(self) -> "KvLayout":
        """The layers of table 0."""
        return KvLayout(tuple(self.layers[n] for n, table in enumerate(self.tables) if not table))

    @property
    def windowed(self) -> "KvLayout":
        """The layers of the window tables."""
        return KvLayout(tuple(self.layers[n] for n, table in enumerate(self.tables) if table))

    @property
    def token_shape(self) -> tuple[int, ...]:
        """[layers, keys or values, kv_heads, head_dim], or flat if the layers' shapes differ."""
        shapes = {layer.token_shape for layer in self.layers}
        return (len(self.layers), *shapes.pop()) if len(shapes) == 1 else (self.num_values,)

    @property
    def windows(self) -> frozenset[int | None]:
        return frozenset(layer.window for layer in self.layers)

    @property
    def num_values(self) -> int:
        """The numbers in one token's KV."""
        return sum(layer.num_values for layer in self.layers)

    @property
    def state_values(self) -> int:
        return sum(state.num_values for state in self.states)

    def token_bytes(self, value_bytes: int) -> int:
        return self.num_values * value_bytes


def count_window_tables(layers: Sequence[CacheSpec]) -> int:
    """The fewest of which none is larger than table 0, whose pages then have no padding.

    None if all layers have a window, or if those that do hold too little to be worth a page.
    """
    sliding = [layer.num_values for layer in layers if layer.window]
    full = sum(layer.num_values for layer in layers if not layer.window)
    if not full or 2 * sum(sliding) <= full:
        return 0
    return -(-len(sliding) // max(full // max(sliding), 1))

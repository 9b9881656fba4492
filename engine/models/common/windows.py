"""Which layers attend to a sliding window."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from .config import Count


class Windows(Struct, kw_only=True):
    """The fields of config.json about windows."""

    num_hidden_layers: int
    sliding_window: Count | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def of_layers(self, slides: Callable[[int], bool]) -> tuple[int | None, ...]:
        """`slides` is the family's rule, for a config that does not list its layers' types."""
        count, types = self.num_hidden_layers, self.layer_types
        if types is not None and len(types) != count:
            raise ValueError(f"layer_types has {len(types)} entries for {count} layers")
        sliding = [types[n] == "sliding_attention" if types else slides(n) for n in range(count)]
        if not any(sliding):
            return ()
        if not self.sliding_window:
            raise ValueError("some layers attend to a window, but no sliding_window is in use")
        return tuple(self.sliding_window if each else None for each in sliding)

    def of_layers_from(self, first: int) -> tuple[int | None, ...]:
        """The usual rule: if there is a window, all layers from `first` on have it."""
        return self.of_layers(lambda layer: bool(self.sliding_window) and layer >= first)

"""The pages and the slots' states, and where each layer finds its part of them.

In a page, a layer's KV is [keys or values, kv_heads, page_size, head_dim].

A head that is narrower than FlashInfer's kernel, as Phi-3's 96 is, takes no more room for that.
Each key is then followed by its value, and the kernel reads on past the end of both. What follows
a key meets zeros in the query, and is finite. What follows a value gives outputs that are dropped.
"""

from itertools import accumulate

import torch
from torch import Tensor

from ...cache.spec import STATE_BYTES, CacheSpec, KvLayout
from .heads import kernel_width
from .sizes import HEAD_DIMS, PAGE_SIZE, pages_of_state


class Pool:
    def __init__(
        self,
        layout: KvLayout,
        num_pages: int,
        num_slots: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.layout = layout
        self.places, width = layout.places(lambda layer: PAGE_SIZE * layer.num_values)
        overhang = max(HEAD_DIMS)  # for the read past the last value
        values = torch.empty(num_pages * width + overhang, dtype=dtype, device=device)
        self.pages = values[:-overhang].view(num_pages, width)
        self.caches = self.caches_in(self.pages)

        # Whole pages for each slot, so that a snapshot is one copy.
        shape = pages_of_state(layout, dtype.itemsize), width * dtype.itemsize // STATE_BYTES
        self.paged_states = torch.zeros(num_slots, *shape, device=device)
        ends = list(accumulate(state.num_values for state in layout.states))
        self.states = self.paged_states.flatten(1).tensor_split(ends, dim=1)[:-1]  # by layer

    def caches_in(self, pages: Tensor) -> list[Tensor]:
        """For each layer, a view of [keys or values, pages, kv_heads, page_size, head_dim]."""
        layers = zip(self.layout.layers, self.places, strict=True)
        return [_cache(pages[:, place.offset :], layer) for layer, place in layers]


def widened(cache: Tensor) -> Tensor:
    """A layer's cache as FlashInfer reads it."""
    return cache.as_strided((*cache.shape[:-1], kernel_width(cache.shape[-1])), cache.stride())


def _cache(pages: Tensor, layer: CacheSpec) -> Tensor:
    heads, dim, own = layer.num_kv_heads, layer.head_dim, pages[:, : PAGE_SIZE * layer.num_values]
    if kernel_width(dim) == dim:
        return own.view(len(own), 2, heads, PAGE_SIZE, dim).movedim(1, 0)
    return own.view(len(own), heads, PAGE_SIZE, 2, dim).movedim(3, 0)

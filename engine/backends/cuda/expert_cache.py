"""Experts in host memory, behind a cache that the device runs by itself."""

from collections.abc import Callable

from torch import Tensor

from ..common.host_experts import HostExperts
from .kernels.expert_cache import LruState, fetch


class ExpertCache(HostExperts):
    _state: LruState

    @property
    def totals(self) -> Tensor:
        """The fields of `ExpertCounts`, on the device."""
        return self._state.totals

    def reserve(self, cache_size: int) -> None:
        """Graphs that were captured before are of no more use."""
        super().reserve(cache_size)
        self._state = LruState.empty(self.num_experts, cache_size, self._device)

    def clear(self) -> None:
        """Empties it and its counts in place, so that graphs stay good."""
        empty = LruState.empty(self.num_experts, self.cache_size, self._device)
        for table, fresh in zip(self._state, empty, strict=True):
            table.copy_(fresh)

    def keep(self, rows: Tensor) -> Callable[[Tensor], Tensor]:
        """Moves a layer's experts to the host, a row of bytes each.

        Returns a function from their counts of tokens to their addresses on the device, which
        hold until another layer's are asked for.
        """
        bank = self.add_bank(*rows.shape)
        bank.rows.copy_(rows)
        return lambda counts: fetch(
            counts, bank, self.places, self._state, self.cache_size, self.admits
        )

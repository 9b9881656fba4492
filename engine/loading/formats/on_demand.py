"""A layer's experts, where each must be copied to be of use to a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .matrix import Matrix


@dataclass(frozen=True)
class OnDemand(Sequence[Matrix]):
    """Makes a matrix each time that it is asked for, so that one at a time takes memory."""

    numbers: range
    make: Callable[[int], Matrix]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return OnDemand(self.numbers[index], self.make)
        return self.make(self.numbers[index])

"""Divides room, such as places, pages or bytes, so that no party is left with less than its due.

Anyone may take what is free. When nothing is, the party that holds most gives way to one that
holds less. So an idle party's share is lent, and comes back on demand.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Generic, TypeVar

Party = TypeVar("Party")


class Shares(Generic[Party]):
    """What each party holds. One that holds nothing is forgotten."""

    def __init__(self) -> None:
        self.total = 0
        self._entries: dict[Party, tuple[int, int, Party]] = {}  # amount, when it changed, party
        self._ranking: list[tuple[int, int, Party]] = []
        self._num_changes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, party: Party) -> int:
        return self._entries[party][0] if party in self._entries else 0

    def add(self, party: Party, amount: int) -> None:
        """A negative amount gives room back."""
        held = self[party] + amount
        if party in self._entries:
            del self._ranking[bisect_left(self._ranking, self._entries.pop(party)[:2])]
        if held:
            self._num_changes += 1
            self._entries[party] = held, self._num_changes, party
            insort(self._ranking, self._entries[party])
        self.total += amount

    def heaviest_first(self) -> Iterator[Party]:
        """Of equals, the one that changed last. Nothing may be added meanwhile."""
        return (party for _, _, party in reversed(self._ranking))

    def who_gives_way(self, party: Party, amount: int) -> Party | None:
        """Who makes room for `party` to take `amount` more. None if it would then hold the most."""
        if self._ranking and self._ranking[-1][0] > self[party] + amount:
            return self._ranking[-1][2]
        return None

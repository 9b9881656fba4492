"""Remembers values for several parties, none of which can push out another's share."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

from .shares import Shares

Party = TypeVar("Party")
Key = TypeVar("Key")
Value = TypeVar("Value")


class FairMemo(Generic[Party, Key, Value]):
    """When it is full, the party with the most values loses its least recently used one.

    Safe to use from several threads.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: dict[Party, OrderedDict[Key, Value]] = {}
        self._shares: Shares[Party] = Shares()
        self._lock = threading.Lock()

    def get(self, party: Party, key: Key) -> Value | None:
        with self._lock:
            if key not in self._values.get(party, ()):
                return None
            self._values[party].move_to_end(key)
            return self._values[party][key]

    def put(self, party: Party, key: Key, value: Value) -> None:
        with self._lock:
            own = self._values.setdefault(party, OrderedDict())
            self._shares.add(party, key not in own)
            own[key] = value
            if self._shares.total > self._capacity:
                heaviest = next(self._shares.heaviest_first())
                self._shares.add(heaviest, -1)
                self._values[heaviest].popitem(last=False)
                if not self._values[heaviest]:
                    del self._values[heaviest]

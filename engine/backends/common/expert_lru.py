"""Decides which experts the device holds: the most recently used, of whichever layers."""

from collections import OrderedDict
from typing import NamedTuple

from ....ipc.memory import ExpertCounts


class Fetch(NamedTuple):
    """Where a layer's expert is computed from."""

    place: int  # a slot of the cache, or the cache's size plus the expert's number in its layer
    is_missing: bool  # so it must be copied there first


def count_fetches(fetches: list[Fetch], admits: bool, expert_bytes: int) -> ExpertCounts:
    moved = sum(fetch.is_missing for fetch in fetches)
    if admits:
        return ExpertCounts(len(fetches) - moved, moved, moved_bytes=moved * expert_bytes)
    return ExpertCounts(streamed=moved, moved_bytes=moved * expert_bytes)


class ExpertLru:
    """The cuda back end has a copy of this on the device, which must decide alike.

    Experts are numbered through all layers. Of slots that were last used together, the lowest is
    given up first.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._slots: dict[int, int] = {}  # by expert
        self._holders = OrderedDict[int, int | None].fromkeys(range(size))  # the stalest first

    def locate(self, first: int, wanted: list[int], admits: bool) -> list[Fetch]:
        """For the experts `first + n` of one layer, in rising order, which are needed at once.

        A missing one is staged beyond the cache if all slots are taken by the others. Unless
        the cache `admits`, all missing ones are, and it does not change.
        """
        used = {self._slots[first + n] for n in wanted if first + n in self._slots}
        stalest = (slot for slot in self._holders if admits and slot not in used)
        fetches = [
            Fetch(self._slots[first + n], False)
            if first + n in self._slots
            else Fetch(next(stalest, self._size + n), True)
            for n in wanted
        ]
        if admits:
            for (slot, _), n in sorted(zip(fetches, wanted, strict=True)):
                if slot < self._size:
                    self._use(slot, first + n)
        return fetches

    def _use(self, slot: int, expert: int) -> None:
        if (evicted := self._holders.pop(slot)) is not None:
            del self._slots[evicted]
        self._holders[slot], self._slots[expert] = expert, slot

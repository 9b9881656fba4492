"""The order in which one user's snapshots are evicted: by their age over their worth."""

from collections import OrderedDict

from .tree import Part

SPARE, LEAST, GREATEST = 0, 1, 4  # ranks; each above the least may stay unused twice as long


class PartQueue:
    """Time is counted in requests. The ranks are few, so that a choice takes constant time."""

    def __init__(self) -> None:
        self._used_at: dict[int, OrderedDict[Part, int]] = {}  # by rank, the longest unused first

    def __bool__(self) -> bool:
        return bool(self._used_at)

    def add(self, part: Part, now: int) -> None:
        self._used_at.setdefault(part.rank, OrderedDict())[part] = now

    def remove(self, part: Part) -> None:
        del self._used_at[part.rank][part]
        if not self._used_at[part.rank]:
            del self._used_at[part.rank]

    def first(self, now: int) -> Part:
        oldest = [next(iter(parts.items())) for parts in self._used_at.values()]
        return max(oldest, key=lambda each: ((now - each[1]) / 2 ** each[0].rank, -each[0].rank))[0]

    def parts(self) -> list[Part]:
        """The lowest rank's first."""
        return [part for rank in sorted(self._used_at) for part in self._used_at[rank]]

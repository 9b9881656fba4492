"""Decides after which of a sequence's tokens snapshots are taken."""

from bisect import bisect_left, bisect_right, insort

# A snapshot costs a step and much room, so none is taken on a guess to spare fewer tokens.
MIN_GAIN = 16
# Two prompts may agree a little beyond what all of their kind share, so a third departs earlier.
BRANCH_MARGIN = 32


class Stops:
    """The positions that a sequence has yet to take snapshots at, in rising order."""

    def __init__(self, boundaries: tuple[int, ...], max_stored: int, page_size: int) -> None:
        self.named = {*boundaries, max_stored}  # what is stored is of no use without one at its end
        self.is_chat = bool(boundaries)
        self.branches: set[int] = set()
        self._positions = sorted(each for each in self.named if 0 < each <= max_stored)
        self._max_stored, self._page_size = max_stored, page_size

    def __contains__(self, position: int) -> bool:
        return position in self._positions

    def add(self, position: int) -> None:
        if 0 < position <= self._max_stored and position not in self:
            insort(self._positions, position)

    def add_guess(self, position: int, resumable: int) -> None:
        """Unless it is near a stop before it, or near `resumable`, which needs no computing."""
        if position - self._latest(position, resumable) >= MIN_GAIN:
            self.add(position)

    def add_branch(self, position: int, resumable: int, is_repeat: bool, after: int = 0) -> int:
        """Two prompts part at `position`. Returns the stop that serves both, or `resumable`.

        Only what lies beyond `after` can still be taken.
        """
        position = min(position, self._max_stored)
        latest = self._latest(position, resumable)
        if position - latest < MIN_GAIN:
            # Those who resume within a page that they share would write its rest one at a time.
            position -= position % self._page_size
        if position <= max(latest, after):
            return latest
        added = [position]
        if not is_repeat and position - max(latest + BRANCH_MARGIN, after + 1) >= BRANCH_MARGIN:
            added.append(position - BRANCH_MARGIN)
        for each in added:
            self.add(each)
            self.branches.add(each)
        return position

    def after(self, position: int) -> int | None:
        index = bisect_right(self._positions, position)
        return self._positions[index] if index < len(self._positions) else None

    def skip_to(self, position: int) -> None:
        del self._positions[: bisect_left(self._positions, position)]

    def pop(self, position: int) -> int | None:
        """The first, if it is not beyond `position`."""
        positions = self._positions
        return positions.pop(0) if positions and positions[0] <= position else None

    def _latest(self, position: int, resumable: int) -> int:
        index = bisect_right(self._positions, position)
        return max(self._positions[index - 1] if index else 0, resumable)

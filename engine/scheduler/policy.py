"""Whose prompt is computed next."""

from operator import attrgetter

from .sequence import Running

# The oldest prompt goes first after this many steps in a row that gave it less than its share.
MAX_STEPS_OVERTAKEN = 3
OLDEST_SHARE = 0.25


class PrefillOrder:
    """The order of chunks: whoever has least left, with regular turns for the oldest."""

    def __init__(self) -> None:
        self._num_steps_overtaken = 0

    def arrange(self, oldest_first: list[Running]) -> list[Running]:
        num_ahead = 1 if self._num_steps_overtaken >= MAX_STEPS_OVERTAKEN else 0
        rest = sorted(oldest_first[num_ahead:], key=attrgetter("num_pending"))
        return oldest_first[:num_ahead] + rest

    def record(self, oldest_progress: int, num_chunk_tokens: int) -> None:
        overtaken = oldest_progress < OLDEST_SHARE * num_chunk_tokens
        self._num_steps_overtaken = self._num_steps_overtaken + 1 if overtaken else 0

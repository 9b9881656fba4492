"""Who goes next."""

from bisect import insort
from operator import attrgetter, itemgetter

from .sequence import Running, Sequence

# The oldest prompt goes first after this many steps in a row that gave it less than its share.
MAX_STEPS_OVERTAKEN = 3
OLDEST_SHARE = 0.25


class WaitingQueue:
    """The order of admission: preempted sequences, then short prompts ahead of long ones.

    Age is counted in tokens admitted, so once as many have been let in as a waiting prompt has,
    nothing that arrives later overtakes it.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[int, Sequence]] = []  # sorted by when each is due
        self._num_admitted_tokens = 0

    def add(self, sequence: Sequence) -> None:
        due = self._num_admitted_tokens + len(sequence.tokens)
        insort(self._entries, (due, sequence), key=itemgetter(0))

    def add_preempted(self, sequence: Sequence) -> None:
        self._entries.insert(0, (0, sequence))

    def peek(self) -> Sequence | None:
        return self._entries[0][1] if self._entries else None

    def pop(self) -> None:
        self._num_admitted_tokens += len(self._entries.pop(0)[1].tokens)

    def discard(self, sequence: Sequence) -> None:
        self._entries = [entry for entry in self._entries if entry[1] is not sequence]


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

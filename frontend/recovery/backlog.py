"""Holds the sequences that no scheduler has, and decides which is sent next."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from ...ipc.sequences import Generate
from .culprits import SUSPECT_CRASHES

# A step that crashes reports nothing, so any sequence in the queue may have been in it. After a
# crash only this many of those are queued at a time, and a second one leaves few suspects.
MAX_UNTRIED = 16


class Replayable(Protocol):
    message: Generate
    started_at: float | None  # None: it has never left a queue

    @property
    def num_crashes(self) -> int: ...


Held = TypeVar("Held", bound=Replayable)


class Backlog(Generic[Held]):
    """As in a scheduler, each user has a queue for each priority, and the queues take turns.

    So a new sequence waits behind those that were interrupted only if they are its own user's.
    """

    def __init__(self) -> None:
        self._queues: OrderedDict[tuple[int, str], OrderedDict[Held, None]] = OrderedDict()
        self._suspects: dict[Held, None] = {}
        self._untried: set[Held] = set()  # taken, and perhaps still in a queue

    def __len__(self) -> int:
        return sum(map(len, self._queues.values())) + len(self._suspects)

    def __iter__(self) -> Iterator[Held]:
        return chain(self._suspects, *self._queues.values())

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    def add(self, sequence: Held) -> None:
        if sequence.num_crashes >= SUSPECT_CRASHES:
            self._suspects[sequence] = None
        else:
            self._queues.setdefault(_queue_key(sequence), OrderedDict())[sequence] = None

    def take_back(self, sequences: list[Held]) -> None:
        self._untried.difference_update(sequences)
        held = sorted([*self, *sequences], key=_replay_order)
        self._queues.clear()
        self._suspects.clear()
        for sequence in held:
            self.add(sequence)

    def discard(self, sequence: Held) -> None:
        """Forgets a sequence that has finished, here or in a scheduler."""
        self._leave_queue(sequence)
        self._suspects.pop(sequence, None)
        self._untried.discard(sequence)

    def pop_suspect(self) -> Held:
        """Takes the suspect that has met the most crashes."""
        sequence = max(self._suspects, key=attrgetter("num_crashes"))
        del self._suspects[sequence]
        return sequence

    def pop(self) -> Held | None:
        """Takes the next that may share a replica with others, if one may go now."""
        self._untried = set(filter(_was_never_launched, self._untried))
        for key, queue in self._queues.items():
            sequence = next(iter(queue))
            if sequence.num_crashes and _was_never_launched(sequence):
                if len(self._untried) >= MAX_UNTRIED:
                    continue
                self._untried.add(sequence)
            self._queues.move_to_end(key)
            self._leave_queue(sequence)
            return sequence
        return None

    def _leave_queue(self, sequence: Held) -> None:
        if queue := self._queues.get(key := _queue_key(sequence)):
            queue.pop(sequence, None)
            if not queue:
                del self._queues[key]


def _was_never_launched(sequence: Replayable) -> bool:
    return sequence.started_at is None


def _queue_key(sequence: Replayable) -> tuple[int, str]:
    return sequence.message.priority, sequence.message.user


def _replay_order(sequence: Replayable) -> tuple[bool, int, int]:
    return _was_never_launched(sequence), sequence.message.priority, sequence.message.id

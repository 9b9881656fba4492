"""Holds the sequences that no scheduler has, and decides which is sent next."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from ...ipc.sequences import Generate
from .culprits import SUSPECT_CRASHES

# A step that crashes reports nothing, so any sequence in the queue may have been in it. After a
# crash only this many of those are queued at a time, and a second one leaves few suspects.
# A tenant may have its share of them, and at least one, even if the others have taken all.
MAX_UNTRIED = 16


class Replayable(Protocol):
    message: Generate
    started_at: float | None  # None: it has never left a queue

    @property
    def num_crashes(self) -> int: ...


Held = TypeVar("Held", bound=Replayable)
_QueueKey = tuple[int, str]  # priority, user


class Backlog(Generic[Held]):
    """As in a scheduler, tenants take turns, and within one a queue for each user and priority.

    So a new sequence waits behind those that were interrupted only if they are its own user's.
    """

    def __init__(self) -> None:
        self._tenants: OrderedDict[str, OrderedDict[_QueueKey, OrderedDict[Held, None]]]
        self._tenants = OrderedDict()
        self._suspects: dict[Held, None] = {}
        self._untried: set[Held] = set()  # taken, and perhaps still in a queue

    def __len__(self) -> int:
        return sum(map(len, self._queues())) + len(self._suspects)

    def __iter__(self) -> Iterator[Held]:
        return chain(self._suspects, *self._queues())

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    def add(self, sequence: Held) -> None:
        if sequence.num_crashes >= SUSPECT_CRASHES:
            self._suspects[sequence] = None
        else:
            queues = self._tenants.setdefault(sequence.message.tenant, OrderedDict())
            queues.setdefault(_queue_key(sequence), OrderedDict())[sequence] = None

    def take_back(self, sequences: list[Held]) -> None:
        self._untried.difference_update(sequences)
        held = sorted([*self, *sequences], key=_replay_order)
        self._tenants.clear()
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
        num_untried = Counter(each.message.tenant for each in self._untried)
        share = max(MAX_UNTRIED // max(len(self._tenants.keys() | num_untried.keys()), 1), 1)
        for tenant, queues in self._tenants.items():
            may_try = len(self._untried) < MAX_UNTRIED or num_untried[tenant] < share
            for key, queue in queues.items():
                sequence = next(iter(queue))
                if sequence.num_crashes and _was_never_launched(sequence):
                    if not may_try:
                        continue
                    self._untried.add(sequence)
                self._tenants.move_to_end(tenant)
                queues.move_to_end(key)
                self._leave_queue(sequence)
                return sequence
        return None

    def _queues(self) -> Iterator[OrderedDict[Held, None]]:
        return (queue for queues in self._tenants.values() for queue in queues.values())

    def _leave_queue(self, sequence: Held) -> None:
        tenant, key = sequence.message.tenant, _queue_key(sequence)
        if (queues := self._tenants.get(tenant)) and (queue := queues.get(key)):
            queue.pop(sequence, None)
            if not queue:
                del queues[key]
            if not queues:
                del self._tenants[tenant]


def _was_never_launched(sequence: Replayable) -> bool:
    return sequence.started_at is None


def _queue_key(sequence: Replayable) -> _QueueKey:
    return sequence.message.priority, sequence.message.user


def _replay_order(sequence: Replayable) -> tuple[bool, int, int]:
    return _was_never_launched(sequence), sequence.message.priority, sequence.message.id

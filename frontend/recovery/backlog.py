"""Which held sequence is sent next, so that one that crashes workers is singled out.

After one crash all go on together. Those that meet a second without progress are suspects, and
each is tried with a replica to itself. One that crashes it twice there is the culprit.
"""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter

from ..client.sequence import OpenSequence

SUSPECT_STRIKES = 2
MAX_STRIKES = 4

# A step that crashes reports nothing, so any sequence in the queue may have been in it. After a
# crash only this many of those are queued at a time, and a second one leaves few suspects.
MAX_UNTRIED = 16

_Line = OrderedDict[OpenSequence, None]


class Backlog:
    """Sequences that no scheduler has.

    As in a scheduler, each user has a lane for each priority, and the lanes take turns. So a new
    sequence waits behind those that were interrupted only if they are its own user's.
    """

    def __init__(self) -> None:
        self._lanes: OrderedDict[tuple[int, str], _Line] = OrderedDict()  # none is empty
        self._suspects: _Line = OrderedDict()
        self._untried: set[OpenSequence] = set()  # taken, and perhaps still in a queue

    def __len__(self) -> int:
        return sum(map(len, self._lanes.values())) + len(self._suspects)

    def __iter__(self) -> Iterator[OpenSequence]:
        return chain(self._suspects, *self._lanes.values())

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    def add(self, sequence: OpenSequence) -> None:
        if is_suspect(sequence):
            self._suspects[sequence] = None
        else:
            self._lanes.setdefault(_lane_of(sequence), OrderedDict())[sequence] = None

    def take_back(self, sequences: list[OpenSequence]) -> None:
        self._untried.difference_update(sequences)
        held = sorted([*self, *sequences], key=_place)
        self._lanes.clear()
        self._suspects.clear()
        for sequence in held:
            self.add(sequence)

    def discard(self, sequence: OpenSequence) -> None:
        """It has ended, here or in a scheduler."""
        self._leave_lane(sequence)
        self._suspects.pop(sequence, None)
        self._untried.discard(sequence)

    def pop_suspect(self) -> OpenSequence:
        """The one that is closest to a verdict."""
        sequence = max(self._suspects, key=attrgetter("num_strikes"))
        del self._suspects[sequence]
        return sequence

    def pop(self) -> OpenSequence | None:
        """The next that may share a replica with others, and may go now."""
        self._untried = set(filter(_is_queued, self._untried))
        for key, lane in self._lanes.items():
            sequence = next(iter(lane))
            if sequence.num_strikes and _is_queued(sequence):
                if len(self._untried) >= MAX_UNTRIED:
                    continue
                self._untried.add(sequence)
            self._lanes.move_to_end(key)
            self._leave_lane(sequence)
            return sequence
        return None

    def _leave_lane(self, sequence: OpenSequence) -> None:
        if lane := self._lanes.get(key := _lane_of(sequence)):
            lane.pop(sequence, None)
            if not lane:
                del self._lanes[key]


def is_suspect(sequence: OpenSequence) -> bool:
    return sequence.num_strikes >= SUSPECT_STRIKES


def _is_queued(sequence: OpenSequence) -> bool:
    return sequence.timeline.launched_at is None


def _lane_of(sequence: OpenSequence) -> tuple[int, str]:
    return sequence.request.priority, sequence.request.user


def _place(sequence: OpenSequence) -> tuple[bool, int, int]:
    return _is_queued(sequence), sequence.request.priority, sequence.request.id

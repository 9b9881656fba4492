"""One tenant's waiting sequences, and which of them is admitted next."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Container
from dataclasses import dataclass, field

from .sequence import Sequence

# After this many admissions in a row that passed over other priorities, one of those has a turn.
MAX_OVERTAKES = 8


@dataclass(slots=True, eq=False)
class _Lane:
    """One user's sequences of one priority: the preempted, then short prompts before long ones.

    Age is counted in tokens admitted, so once as many have been let in as a waiting prompt has,
    nothing that arrives later overtakes it.
    """

    priority: int
    user: str
    entries: list[tuple[int, int, Sequence]] = field(default_factory=list)  # due, arrival
    num_admitted_tokens: int = 0


class WaitingQueue:
    """The smallest priority number first, within which users take turns."""

    def __init__(self) -> None:
        self._lanes: dict[tuple[int, str], _Lane] = {}
        self._places: dict[Sequence, tuple[int, int]] = {}  # in their lanes
        # By priority, the lanes that are not held back. At both levels, the longest unserved first.
        self._turns: OrderedDict[int, OrderedDict[_Lane, None]] = OrderedDict()
        self._priorities: list[int] = []  # those of `_turns`, sorted
        self._held_back: dict[str, list[_Lane]] = {}
        self._num_arrivals = 0
        self._num_overtakes = 0

    def __len__(self) -> int:
        return len(self._places)

    def add(self, sequence: Sequence) -> None:
        key = sequence.priority, sequence.user
        if key not in self._lanes:
            self._lanes[key] = _Lane(*key)
            self._enter(self._lanes[key])
        lane = self._lanes[key]
        self._num_arrivals += 1
        place = lane.num_admitted_tokens + len(sequence.tokens), self._num_arrivals
        if sequence.seniority:
            place = -1, sequence.seniority
        self._places[sequence] = place
        insort(lane.entries, (*place, sequence))

    def give_turn(self, sequence: Sequence) -> None:
        """Put its lane, which is not held back, first among those of its priority."""
        lane = self._lanes[sequence.priority, sequence.user]
        self._turns[lane.priority].move_to_end(lane, last=False)

    def peek(self) -> Sequence | None:
        if not self._turns:
            return None
        overdue = self._num_overtakes >= MAX_OVERTAKES
        priority = next(iter(self._turns)) if overdue else self._priorities[0]
        return next(iter(self._turns[priority])).entries[0][2]

    def peek_past(self, users: Container[str]) -> Sequence | None:
        """The next with the smallest priority number that belongs to none of `users`."""
        lanes = self._turns[self._priorities[0]] if self._turns else ()
        return next((lane.entries[0][2] for lane in lanes if lane.user not in users), None)

    def pop(self, sequence: Sequence) -> None:
        """Take out what `peek` gave, as admitted."""
        lane = self._lanes[sequence.priority, sequence.user]
        if not sequence.seniority:
            lane.num_admitted_tokens += len(sequence.tokens)
        overtook = len(self._turns) > 1 and self._num_overtakes < MAX_OVERTAKES
        self._num_overtakes = self._num_overtakes + 1 if overtook else 0
        self._turns.move_to_end(lane.priority)
        self._turns[lane.priority].move_to_end(lane)
        self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        if sequence not in self._places:
            return
        lane = self._lanes[sequence.priority, sequence.user]
        del lane.entries[bisect_left(lane.entries, self._places.pop(sequence))]
        if not lane.entries:
            del self._lanes[lane.priority, lane.user]
            if lane in self._turns.get(lane.priority, ()):
                self._leave(lane)

    def hold_back(self, sequence: Sequence) -> None:
        """Let others pass what `peek` gave, until `resume`."""
        lane = self._lanes[sequence.priority, sequence.user]
        self._leave(lane)
        self._held_back.setdefault(lane.user, []).append(lane)

    def resume(self, user: str) -> None:
        for lane in self._held_back.pop(user, ()):
            if lane.entries:
                self._enter(lane)

    def _enter(self, lane: _Lane) -> None:
        if lane.priority not in self._turns:
            self._turns[lane.priority] = OrderedDict()
            insort(self._priorities, lane.priority)
        self._turns[lane.priority][lane] = None

    def _leave(self, lane: _Lane) -> None:
        del self._turns[lane.priority][lane]
        if not self._turns[lane.priority]:
            del self._turns[lane.priority]
            del self._priorities[bisect_left(self._priorities, lane.priority)]

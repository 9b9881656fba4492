"""Which sequences hold slots and pages."""

from collections import Counter, deque
from collections.abc import Callable

from ...ipc.sequences import SequenceId
from ..cache.pool import PagePool
from ..cache.table import Claim, PageTable
from ..disk.index import Piece
from ..pins.registry import Pins
from .sequence import Running, Sequence
from .waiting import WaitingQueue


class Roster:
    """Pins give up their pages only to a sequence that has the rest of the pool to itself."""

    def __init__(self, pool: PagePool, pins: Pins, num_slots: int) -> None:
        self.pool = pool
        self.running: dict[SequenceId, Running] = {}  # oldest first
        self.num_preemptions = 0
        self._pins = pins
        self.waiting = WaitingQueue()
        self._free_slots = list(reversed(range(num_slots)))
        self._num_running: Counter[str] = Counter()  # by user
        self._stopped_at: int | None = None  # the pool's releases when admission last stopped

    @property
    def may_admit(self) -> bool:
        """Whether anything has changed since admission last stopped."""
        return self._stopped_at != self.pool.num_releases

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)
        self._stopped_at = None

    def admit(self, find: Callable[[PageTable, list[Piece]], list[Piece]]) -> Sequence | None:
        """Admit while there is room. Stops at a sequence that never can fit, and returns it."""
        pool = self.pool
        while self._free_slots and (sequence := self.waiting.peek()):
            claim = Claim(pool, sequence.namespace, sequence.tokens, sequence.num_reusable)
            if claim.num_pages > pool.num_pages - len(pool.system):
                return sequence
            num_wanted, user = claim.num_wanted, sequence.user
            # A user with something running can wait for that, and leave the others their caches.
            greedy = user in self._num_running and pool.crowds_out(user, num_wanted)
            if greedy and self.waiting.hold_back(sequence):
                continue
            # Without a spare page for each running sequence, a newcomer is soon preempted again.
            if num_wanted + len(self.running) > pool.num_available:
                if self.running or not self._pins.give_way(sequence.id):
                    break
                continue
            self.waiting.pop(sequence)
            table = PageTable.take(pool, claim, sequence.id, user, sequence.max_stored)
            sequence.root = table.root
            pieces = deque(find(table, sequence.imported))
            self.running[sequence.id] = Running(
                sequence, self._free_slots.pop(), table, pieces=pieces
            )
            self._num_running[user] += 1
        self._stopped_at = pool.num_releases
        return None

    def make_room(self) -> bool:
        """For a running sequence to grow into. Returns whether one was preempted for it."""
        newest = next(reversed(self.running.values()))
        if len(self.running) == 1 and self._pins.give_way(newest.sequence.id):
            return False
        self.vacate(newest).release()
        self.waiting.add_preempted(newest.sequence)
        self.num_preemptions += 1
        return True

    def vacate(self, running: Running) -> PageTable:
        """Free a slot. The pages are the caller's to release."""
        user = running.sequence.user
        del self.running[running.sequence.id]
        self._free_slots.append(running.slot)
        self._num_running[user] -= 1
        if not self._num_running[user]:
            del self._num_running[user]
        self.waiting.resume(user)
        self._stopped_at = None
        return running.table

    def remove(self, sequence: Sequence) -> PageTable | None:
        """Forget a sequence that has ended, wherever it is."""
        self._pins.note_end(sequence.id)
        if running := self.running.get(sequence.id):
            return self.vacate(running)
        self.waiting.discard(sequence)
        self._stopped_at = None
        return None

"""Which sequences hold slots and pages."""

from collections import Counter, deque
from collections.abc import Callable
from itertools import count
from operator import attrgetter

from ...ipc.sequences import SequenceId
from ..cache.lease import Claim, PageTable
from ..cache.pins.registry import Pins
from ..cache.pool import PagePool
from ..cache.tiers.disk.index import Piece
from .sequence import Running, Sequence
from .waiting import WaitingQueue

Find = Callable[[PageTable, list[Piece]], list[Piece]]


class Roster:
    """Pins give up their pages only to a sequence that has the rest of the pool to itself.

    The oldest running sequence is never preempted for another, so each ends, at worst as that one.
    """

    def __init__(self, pool: PagePool, pins: Pins, num_slots: int) -> None:
        self.pool = pool
        self.running: dict[SequenceId, Running] = {}  # in the order of admission
        self.num_preemptions = 0
        self._pins = pins
        self.waiting = WaitingQueue()
        self._free_slots = list(reversed(range(num_slots)))
        self._num_running: Counter[str] = Counter()  # by user
        self._stopped_at: int | None = None  # the pool's releases when admission last stopped
        self._seniorities = count(1)

    @property
    def may_admit(self) -> bool:
        """Whether anything has changed since admission last stopped."""
        return self._stopped_at != self.pool.num_releases

    def add(self, sequence: Sequence) -> None:
        if sequence.has_output:  # it was running before a restart, so it queues as if preempted
            sequence.seniority = next(self._seniorities)
        self.waiting.add(sequence)
        self._stopped_at = None

    def admit(self, find: Find) -> Sequence | None:
        """Admit while there is room. Stops at a sequence that never can fit, and returns it.

        Also stops after a preemption, whose victim may have a token under way and cannot return.
        """
        pool, num_preemptions = self.pool, self.num_preemptions
        while self._free_slots and (sequence := self.waiting.peek()):
            claim = self._claim(sequence)
            if claim.num_pages > pool.num_pages - len(pool.system):
                return sequence
            num_wanted, user = claim.num_wanted, sequence.user
            # A user with something running can wait for that, and leave the others their caches.
            num_own = self._num_running[user]
            if num_own and pool.crowds_out(user, user, num_wanted + num_own):
                self.waiting.hold_back(sequence)
                continue
            # Without a spare page for each running sequence, a newcomer is soon preempted again.
            if num_wanted + len(self.running) > pool.num_available:
                if self.running or not self._pins.give_way(sequence.id):
                    break
                continue
            self.waiting.pop(sequence)
            self._seat(sequence, claim, find)
            if self.num_preemptions > num_preemptions:
                return None
        self._stopped_at = pool.num_releases
        while self._cut_in(find):
            if self.num_preemptions > num_preemptions:
                break
        return None

    def grow(self, growers: list[Running]) -> None:
        """Give each its next page, unless it is among those that are preempted for that."""
        pool = self.pool
        heaviest = self._heaviest() if len(growers) > len(pool.free) else None
        for running in growers:
            id, user = running.sequence.id, running.sequence.user
            if id in self.running:
                running.table.share_full_pages()
            while id in self.running:
                if heaviest is not None and pool.crowds_out(heaviest, user, 1):
                    self._preempt(self._victims(heaviest)[0])
                elif pool.num_available:
                    running.table.grow()
                    break
                elif len(self.running) > 1:
                    self._preempt(self._victims()[0])
                elif not self._pins.give_way(id):
                    self._preempt(running)
                heaviest = self._heaviest()

    def lend_page(self, running: Running) -> bool:
        """Give it a page for a draft, unless someone else would miss that."""
        pool, user = self.pool, running.sequence.user
        if pool.num_available <= len(self.running) or pool.crowds_out(user, user, 1):
            return False
        running.table.share_full_pages()
        running.table.grow()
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

    def preempt_all(self, involved: list[Sequence]) -> None:
        """Steps were lost. Some who were involved in them had already given up their slots."""
        for running in list(self.running.values()):
            table = running.table
            table.num_computed = min(table.num_computed, len(table.tokens))
            self._preempt(running)
        for sequence in involved:
            if not sequence.finished:
                self.waiting.discard(sequence)
                self.waiting.add(sequence)
        self._stopped_at = None

    def set_num_slots(self, count: int) -> None:
        """No fewer than before, unless nothing is running."""
        taken = {running.slot for running in self.running.values()}
        self._free_slots = [slot for slot in reversed(range(count)) if slot not in taken]
        self._stopped_at = None

    def remove(self, sequence: Sequence) -> PageTable | None:
        """Forget a sequence that has ended, wherever it is."""
        self._pins.note_end(sequence.id)
        if running := self.running.get(sequence.id):
            return self.vacate(running)
        self.waiting.discard(sequence)
        self._stopped_at = None
        return None

    def _claim(self, sequence: Sequence) -> Claim:
        return Claim(self.pool, sequence.namespace, sequence.tokens, sequence.num_reusable)

    def _seat(self, sequence: Sequence, claim: Claim, find: Find) -> None:
        while (heaviest := self._heaviest()) is not None:
            num_new = claim.num_pages - len(claim.found)
            if not self.pool.crowds_out(heaviest, sequence.user, num_new):
                break
            self._preempt(self._victims(heaviest)[0])
            claim = self._claim(sequence)
        table = PageTable.take(self.pool, claim, sequence.id, sequence.user, sequence.max_stored)
        sequence.root = table.root
        sequence.seniority = sequence.seniority or next(self._seniorities)
        pieces = deque(find(table, sequence.imported))
        self.running[sequence.id] = Running(sequence, self._free_slots.pop(), table, pieces=pieces)
        self._num_running[sequence.user] += 1

    def _preempt(self, running: Running) -> None:
        self.vacate(running).release()
        self.waiting.add(running.sequence)
        if running.sequence.user not in self._num_running:  # or it would stall for a whole round
            self.waiting.give_turn(running.sequence)
        self.num_preemptions += 1

    def _weights(self) -> dict[str, int]:
        """The pages in use of each user who has several sequences running."""
        num_in_use = self.pool.shares.num_in_use
        return {user: num_in_use(user) for user, n in self._num_running.items() if n > 1}

    def _heaviest(self) -> str | None:
        weights = self._weights()
        return max(weights, key=weights.__getitem__, default=None)

    def _victims(self, user: str | None = None) -> list[Running]:
        """All but the oldest, or `user`'s: by worst priority, the heaviest user, the newest."""
        weights = self._weights()
        newest_first = sorted(self.running.values(), key=attrgetter("sequence.seniority"))[:0:-1]
        return sorted(
            (running for running in newest_first if user in (None, running.sequence.user)),
            key=lambda r: (-r.sequence.priority, -weights.get(r.sequence.user, -1)),
        )

    def _cut_in(self, find: Find) -> bool:
        """Admit a user who has nothing running, in the place of those who have several.

        This takes nobody's turn, and ends once nobody has several, so the queue cannot starve.
        """
        sequence = self.waiting.peek_past(self._num_running)
        if sequence is None or not (spare := self._spare_for(sequence)):
            return False
        claim = self._claim(sequence)
        num_missing, found = claim.num_wanted - self.pool.num_available, set(claim.found)
        victims: list[Running] = []
        while num_missing > 0 or not (self._free_slots or victims):
            if not spare:
                return False
            victims.append(spare.popleft())
            held = victims[-1].table.held
            num_missing -= sum(node.num_users == 1 and node not in found for node in held)
        self.waiting.discard(sequence)
        for victim in victims:
            self._preempt(victim)
        self._seat(sequence, self._claim(sequence), find)
        return True

    def _spare_for(self, sequence: Sequence) -> deque[Running]:
        """The victims of no better priority, short of each user's last."""
        num_left, spare = self._num_running.copy(), deque[Running]()
        for running in self._victims() if len(num_left) < len(self.running) else ():
            other = running.sequence
            if other.priority >= sequence.priority and num_left[other.user] > 1:
                num_left[other.user] -= 1
                spare.append(running)
        return spare

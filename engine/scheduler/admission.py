"""Decides which sequences hold slots and pages, by admitting and preempting them."""

from collections import Counter, deque
from itertools import count
from operator import attrgetter
from typing import Protocol

from ...ipc.sequences import SequenceId
from ..cache.lease import Lease, PrefixMatch
from ..cache.loader import Loader
from ..cache.prefix_cache import PrefixCache
from .sequence import Running, Sequence
from .waiting import WaitingQueue


class PinnedPages(Protocol):
    """The pins, as the last resort of a sequence that has the rest of the pool to itself."""

    def release_pin_for(self, sequence: SequenceId, tenant: str) -> bool:
        """Unlock one pin's pages until the sequence has finished. False if no pin has any."""
        ...

    def note_finished(self, sequence: SequenceId) -> None: ...


class AdmissionController:
    """The oldest running sequence is never preempted for another, so every sequence finishes."""

    def __init__(
        self, cache: PrefixCache, loader: Loader, pins: PinnedPages, num_slots: int
    ) -> None:
        self.cache, self._pool = cache, cache.pool
        self._loader, self._pins = loader, pins
        self.running: dict[SequenceId, Running] = {}  # in the order of admission
        self.num_preemptions = 0
        self.waiting = WaitingQueue()
        self._free_slots = list(reversed(range(num_slots)))
        self._num_running: Counter[str] = Counter()  # by user
        self._stopped_at: int | None = None  # the pool's releases when admission last stopped
        self._seniorities = count(1)

    @property
    def may_admit(self) -> bool:
        """Whether anything has changed since admission last stopped."""
        return self._stopped_at != self._pool.num_releases

    def add(self, sequence: Sequence) -> None:
        if sequence.has_output:  # it was running before a restart, so it queues as if preempted
            sequence.seniority = next(self._seniorities)
        self.waiting.add(sequence)
        self._stopped_at = None

    def admit(self) -> Sequence | None:
        """Admit while there is room. Returns the first sequence that is too long for the pool.

        A preemption ends the round: its victim may still have a token in flight, so it must not be
        admitted again before the next step.
        """
        pool, num_preemptions = self._pool, self.num_preemptions
        while self._free_slots and (sequence := self.waiting.peek()):
            match = self._match(sequence)
            if match.num_pages > pool.num_usable:
                return sequence
            num_wanted, user = match.num_unlocked, sequence.user
            # A user with something running can wait for that, and leave the others their caches.
            num_own = self._num_running[user]
            if num_own and pool.crowds_out(user, user, num_wanted + num_own):
                self.waiting.hold_back(sequence)
                continue
            # Without a spare page for each running sequence, a newcomer is soon preempted again.
            if num_wanted + len(self.running) > pool.num_available:
                if self.running or not self._pins.release_pin_for(
                    sequence.id, sequence.owner.tenant
                ):
                    break
                continue
            self.waiting.pop(sequence)
            self._admit_one(sequence, match)
            if self.num_preemptions > num_preemptions:
                return None
        self._stopped_at = pool.num_releases
        while self._admit_by_preempting():
            if self.num_preemptions > num_preemptions:
                break
        return None

    def grow(self, growers: list[Running]) -> None:
        """Give each its next page. If the pool is full, some of them may be preempted instead."""
        pool = self._pool
        heaviest = self._heaviest() if len(growers) > len(pool.free) else None
        for running in growers:
            id, user = running.sequence.id, running.sequence.user
            if id in self.running:
                self.cache.insert(running.lease)
            while id in self.running:
                if heaviest is not None and pool.crowds_out(heaviest, user, 1):
                    self._preempt(self._victims(heaviest)[0])
                elif pool.num_available:
                    running.lease.grow()
                    break
                elif len(self.running) > 1:
                    self._preempt(self._victims()[0])
                elif not self._pins.release_pin_for(id, running.sequence.owner.tenant):
                    self._preempt(running)
                heaviest = self._heaviest()

    def lend_page(self, running: Running) -> bool:
        """Give it a page for a draft, if that takes none that another sequence needs."""
        pool, user = self._pool, running.sequence.user
        if pool.num_available <= len(self.running) or pool.crowds_out(user, user, 1):
            return False
        self.cache.insert(running.lease)
        running.lease.grow()
        return True

    def free_slot(self, running: Running) -> Lease:
        """Free a slot. The pages are the caller's to unlock."""
        user = running.sequence.user
        del self.running[running.sequence.id]
        self._free_slots.append(running.slot)
        self._num_running[user] -= 1
        if not self._num_running[user]:
            del self._num_running[user]
        self.waiting.resume(user)
        self._stopped_at = None
        return running.lease

    def preempt_all(self, involved: list[Sequence]) -> None:
        """After steps have failed. Those `involved` that had freed their slots queue again too."""
        for running in list(self.running.values()):
            lease = running.lease
            lease.num_computed = min(lease.num_computed, len(lease.tokens))
            self._preempt(running)
        for sequence in involved:
            if not sequence.finished:
                self.waiting.discard(sequence)
                self.waiting.add(sequence)
        self._stopped_at = None

    def set_num_slots(self, count: int) -> None:
        """The count may only be lowered while nothing is running."""
        taken = {running.slot for running in self.running.values()}
        self._free_slots = [slot for slot in reversed(range(count)) if slot not in taken]
        self._stopped_at = None

    def remove(self, sequence: Sequence) -> Lease | None:
        """Forget a sequence that has finished, whether running or waiting. Returns any lease."""
        self._pins.note_finished(sequence.id)
        if running := self.running.get(sequence.id):
            return self.free_slot(running)
        self.waiting.discard(sequence)
        self._stopped_at = None
        return None

    def _match(self, sequence: Sequence) -> PrefixMatch:
        return self.cache.match(sequence.namespace, sequence.tokens, sequence.num_reusable)

    def _admit_one(self, sequence: Sequence, match: PrefixMatch) -> None:
        while (heaviest := self._heaviest()) is not None:
            if not self._pool.crowds_out(heaviest, sequence.user, match.num_missing):
                break
            self._preempt(self._victims(heaviest)[0])
            match = self._match(sequence)
        lease = self.cache.lock(match, sequence.id, sequence.owner, sequence.max_stored)
        sequence.last_lease = lease
        sequence.seniority = sequence.seniority or next(self._seniorities)
        to_load = deque(self._loader.find(lease, sequence.imported))
        self.running[sequence.id] = Running(sequence, self._free_slots.pop(), lease, to_load)
        self._num_running[sequence.user] += 1

    def _preempt(self, running: Running) -> None:
        self.cache.unlock(self.free_slot(running))
        self.waiting.add(running.sequence)
        if running.sequence.user not in self._num_running:  # or it would stall for a whole round
            self.waiting.give_turn(running.sequence)
        self.num_preemptions += 1

    def _weights(self) -> dict[str, int]:
        """The pages in use of each user who has several sequences running."""
        num_in_use = self._pool.shares.num_in_use
        return {user: num_in_use(user) for user, n in self._num_running.items() if n > 1}

    def _heaviest(self) -> str | None:
        weights = self._weights()
        return max(weights, key=weights.__getitem__, default=None)

    def _victims(self, user: str | None = None) -> list[Running]:
        """Who may be preempted (of `user`'s): worst priority, then heaviest user, then newest."""
        weights = self._weights()
        newest_first = sorted(self.running.values(), key=attrgetter("sequence.seniority"))[:0:-1]
        return sorted(
            (running for running in newest_first if user in (None, running.sequence.user)),
            key=lambda r: (-r.sequence.priority, -weights.get(r.sequence.user, -1)),
        )

    def _admit_by_preempting(self) -> bool:
        """Admit a user who has nothing running, in the place of those who have several.

        This takes nobody's turn, and ends once nobody has several, so the queue cannot starve.
        """
        sequence = self.waiting.peek_past(self._num_running)
        if sequence is None or not (spare := self._spare_for(sequence)):
            return False
        match = self._match(sequence)
        num_missing = match.num_unlocked - self._pool.num_available
        victims: list[Running] = []
        while num_missing > 0 or not (self._free_slots or victims):
            if not spare:
                return False
            victims.append(spare.popleft())
            num_missing -= victims[-1].lease.num_locked_alone(besides=match)
        self.waiting.discard(sequence)
        for victim in victims:
            self._preempt(victim)
        self._admit_one(sequence, self._match(sequence))
        return True

    def _spare_for(self, sequence: Sequence) -> deque[Running]:
        """The victims whose priority is no better than its own, leaving each user one sequence."""
        num_left, spare = self._num_running.copy(), deque[Running]()
        for running in self._victims() if len(num_left) < len(self.running) else ():
            other = running.sequence
            if other.priority >= sequence.priority and num_left[other.user] > 1:
                num_left[other.user] -= 1
                spare.append(running)
        return spare

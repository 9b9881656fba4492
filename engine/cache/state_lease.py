"""The lease of a model with recurrent layers, whose snapshots are copies of a slot's state."""

from dataclasses import dataclass

from ..step import PageUpdate, Slot, StateCopy, StepPlan
from .resumable import ResumableLease
from .tree import Part, Snapshot


@dataclass(slots=True, eq=False, kw_only=True)
class StateLease(ResumableLease):
    """A chunk ends at a stop, and the next plan takes the snapshot.

    Snapshots stay cached while it runs, so they keep no room from any sequence. Only a pin's is
    reserved, and one that was loaded is locked until it is restored.
    """

    _loaded: Part | None = None

    @property
    def parts(self) -> list[Part]:
        return [*self._reserved, *filter(None, [self._loaded])]

    def reserve(self) -> None:
        if self.is_for_pin and not self.snapshots:
            self._spare.append(self.pool.allocate_part(self.owner))

    def prepare(self) -> None:
        if self._source:
            self.keeper.touch(self._source, self.owner)
        while self._can_take and (stop := self.stops.pop(self.position)):
            if stop == self.position:  # a draft may have passed it
                self._keep_at(stop)

    def updates(self, slot: Slot, num_drafted: int = 0) -> list[PageUpdate]:
        self._can_take = not num_drafted  # until it is known how far the state went
        return ResumableLease.updates(self, slot, num_drafted)

    def accept_drafts(self, count: int) -> None:
        self.num_computed += count
        self._can_take = True

    def rewind(self) -> None:
        if self.num_computed > len(self.tokens):
            self.num_computed, self._can_take = len(self.tokens), False

    def _furthest(self, start: int) -> int:
        return min(self.stops.after(start) or len(self.tokens), len(self.tokens))

    def _enter(self, plan: StepPlan, start: int, end: int) -> None:
        if self._source:
            plan.restores.append(StateCopy(self.slot, self._source.state_pages))
        self.stops.skip_to(start + 1)
        self._unlock_loaded()

    def _take(self, position: int, rank: int) -> Snapshot | None:
        if not (part := self._empty_part(position, rank)):
            return None
        self._hang(snapshot := Snapshot(position, [part], self.owner.user, rank))
        self.keeper.write(snapshot, self.slot)
        self.pool.unlock_part(part)
        return snapshot

    def _parts_to_load(self, position: int) -> list[Part]:
        part = self._empty_part(position, None)
        return [part] if part else []

    def _adopt(self, source: Snapshot | None, is_loaded: bool = False) -> None:
        self._unlock_loaded()
        ResumableLease._adopt(self, source)
        if source and is_loaded:
            self.pool.lock(source.parts[0], self.owner)
            self._loaded = source.parts[0]
        if source and self._wants_to_hold(source.position):
            self._hold(source)

    def _leave(self) -> None:
        self._unlock_loaded()
        ResumableLease._leave(self)

    def _is_lost(self, source: Snapshot) -> bool:
        return not ((source.parent or self._loaded) and self._has_kv(source.position))

    def _cancel_load(self) -> None:
        ResumableLease._cancel_load(self)
        while len(self._spare) > (self.is_for_pin and not self.snapshots):
            self.pool.unlock_part(self._spare.pop())

    def _unlock_loaded(self) -> None:
        if self._loaded:
            self.pool.unlock_part(self._loaded)
            self._loaded = None

    def _empty_part(self, position: int, rank: int | None) -> Part | None:
        """It evicts nobody within their share, nor a snapshot of its own of more than `rank`."""
        if self._spare and position == self.num_reusable:
            return self._spare.pop()
        pool, size = self.pool, self.pool.shape.part_size
        if pool.num_available < size or pool.crowds_out_anyone(self.owner, size):
            return None
        while rank is not None and len(pool.free) < size:
            victim = pool.victim()
            if any(each.rank > rank and each.parts == [victim] for each in self._used):
                return None
            pool.evict(victim)
        return pool.allocate_part(self.owner)

"""The lease of a model that can go on from cached KV only where it has a snapshot."""

from dataclasses import dataclass, field

from ..step import PageUpdate, Slot, StepPlan
from .keys import Key
from .lease import ChunkStart, Lease
from .lease_path import LeasePath
from .part_queue import LEAST
from .stops import MIN_GAIN, Stops
from .tree import Part, Snapshot
from .worth import rank_of, rank_path


@dataclass(slots=True, eq=False, kw_only=True)
class ResumableLease(LeasePath):
    """`num_computed` is how far table 0 has its KV. The sequence stands at `position`, before that.

    Between the two, chunks compute the KV again, into the pages that hold it and that others may be
    reading. That takes no room, and the same tokens give the same KV: within rounding on a GPU.
    The system prompt's pages are never written, since a lease has them only if it resumes after it.
    """

    stops: Stops
    slot: Slot
    is_for_pin: bool  # it must end with a snapshot at `num_reusable`
    branch: int = 0  # where it parts from all that the tree had, computed or not
    _position: int | None = 0  # None once it decodes
    _source: Snapshot | None = None  # that its next chunk resumes from
    _incoming: Snapshot | None = None  # that is being loaded
    _spare: list[Part] = field(default_factory=list)  # empty, and reserved for it
    _held: dict[Part, None] = field(default_factory=dict)  # those of `snapshots`
    _used: list[Snapshot] = field(default_factory=list)  # resumed from or taken, in that order
    _step: int | None = None  # of its last chunk
    _can_take: bool = False  # a snapshot at its position would be true

    @property
    def position(self) -> int:
        return self.num_computed if self._position is None else self._position

    @property
    def _reserved(self) -> list[Part]:
        return [*self._spare, *self._held, *(self._incoming.parts if self._incoming else ())]

    @property
    def is_stranded(self) -> bool:
        """The system prompt that it was to resume after has been replaced."""
        is_short = self.position < self.root.base * self.pool.page_size
        return is_short and self.system is not self.keeper.system

    def begin(self, keys: list[Key]) -> None:
        """Of the pages with these keys, it has only those that were found."""
        index = len(self.nodes)
        common = self.parent(index).num_promised(keys[index])
        self.branch = min(index * self.pool.page_size + common, self.num_reusable)
        self._look()
        if self.pool.num_available < len(keys) - index + self.pool.shape.growth - 1:
            self._adopt(None)  # its window is more than admission counted on

    def reserve(self) -> None:
        """Take what admission has counted on beside table 0."""
        raise NotImplementedError

    def num_resumable(self) -> int:
        """Leading tokens that need no computing, as the pool is now."""
        self._look()
        return self.position

    def prepare(self) -> None:
        """Take the snapshots that the last step has made possible."""
        while self._can_take and (stop := self.stops.pop(self.position)):
            self._keep_at(stop)

    def promise(self, other: "ResumableLease") -> int | None:
        """Where it will take a snapshot that spares `other` work, if anywhere."""
        common, after = self.num_common(other), self.position
        if common <= after:
            return None
        for boundary in other.stops.named:
            if after < boundary <= common:
                self.stops.add(boundary)
        stop = self.stops.add_branch(common, other.position, common == other.num_reusable, after)
        return stop if stop > other.position and stop in self.stops else None

    def find_start(self, step: int) -> ChunkStart | None:
        if self._step == step:
            return None
        self._cancel_load()
        start, size = self.num_resumable(), self.pool.page_size
        if self.is_stranded:
            self.pool.num_releases += 1  # so that there is a next plan, which preempts it
            return None
        copy = None
        if start > self.num_computed:
            if not (source := self._holder(start, unless_step=step)):
                return None
            copy = source.page, self.nodes[start // size].page
        if self._step is None:
            self.stops.add_branch(self.branch, start, self.branch == self.num_reusable)
            if not self.is_for_pin:
                self.stops.add_guess(len(self.tokens) - 1, start)
            elif start < self.num_reusable - 1:  # for a prompt that equals it
                self.stops.add(self.num_reusable - 1)
        end = self._furthest(start)
        for index in range(start // size, -(-min(end, self.num_computed) // size)):
            if self.nodes[index].step == step:  # another sequence writes it
                end = index * size
                break
        return ChunkStart(start, copy, end) if end > start else None

    def plan_chunk(
        self, plan: StepPlan, slot: Slot, start: ChunkStart, end: int, step: int
    ) -> None:
        first = start.position
        num_matched = min(self.num_in_pool(), self.num_reusable, end)
        self.keeper.num_recomputed_tokens += max(num_matched - first, 0)
        if source := self._source:
            source.num_hits += 1
            source.spilled = False
            self._used.append(source)
            self.keeper.touch(source, self.owner)
            self.stops.skip_to(first)
        if start.copy:
            plan.page_copies.append(start.copy)
        self._enter(plan, first, end)
        self._source, self._step, self._can_take = None, step, True
        self._position = None if end == len(self.tokens) else end
        self._write(plan, first, end, step)

    def mark_finite(self) -> None:
        Lease.mark_finite(self)
        for snapshot in self._used:
            snapshot.is_finite = True

    def open_snapshot(self, position: int) -> Snapshot | None:
        """Empty pages to load one into, over any number of steps. None if there is no room."""
        if not (self._incoming and self._incoming.position == position):
            self._cancel_load()
            if parts := self._parts_to_load(position):
                self._incoming = Snapshot(position, parts, self.owner.user)
        return self._incoming

    def add_snapshot(self, snapshot: Snapshot) -> None:
        """The plan that is being made has its last load, and table 0 has the KV before it."""
        assert snapshot is self._incoming
        self._incoming = None
        twin = None
        if snapshot.position <= self.max_stored and not (twin := self._hung_at(snapshot.position)):
            self._hang(snapshot)
            self.keeper.write(snapshot, None)
        self._adopt(twin or snapshot, is_loaded=True)
        for part in snapshot.parts:
            self.pool.unlock_part(part)

    def end_at_pin(self) -> None:
        """Keep only what a pin needs: the tokens before the dummy, and the snapshot after them."""
        self.prepare()
        self.tokens, self.num_computed = self.tokens[: self.num_reusable], self.num_reusable
        self._leave()
        self.shrink()
        self.mark_finite()

    def hold_earlier(self, count: int, after: int = 0) -> None:
        """Add to `snapshots` the deepest others that lie on its path, beyond `after`."""
        found = self._on_path(self.num_computed, after)
        for snapshot in [each for each in found if each not in self.snapshots][:count]:
            self._hold(snapshot)

    @property
    def num_unpinned_earlier(self) -> int:
        return sum(part.size for part in self._held_earlier() if not part.num_pins)

    def release_earlier(self) -> None:
        for part in self._held_earlier():
            del self._held[part]
            self.pool.unlock_part(part)
        self.snapshots = self.snapshots[-1:]

    def close(self) -> None:
        """Leave a snapshot where it stopped, if there is room, and rank those on its path."""
        self.prepare()
        gain = self.position - (self._used[-1].position if self._used else 0)
        if self._can_take and self.position <= self.max_stored:
            if self._position is None and gain:
                self._keep_at(self.position, is_guess=True)
            elif gain >= MIN_GAIN:
                self._keep_at(self.position)
        self._cancel_load()
        self._leave()
        self._rank_path()
        while self._held:
            self.pool.unlock_part(self._held.popitem()[0])

    def _furthest(self, start: int) -> int:
        """Where a chunk from `start` must end."""
        raise NotImplementedError

    def _enter(self, plan: StepPlan, start: int, end: int) -> None:
        """Give a chunk what it needs beside table 0."""
        raise NotImplementedError

    def _take(self, position: int, rank: int) -> Snapshot | None:
        """Hang a new one on the tree, if there is room."""
        raise NotImplementedError

    def _parts_to_load(self, position: int) -> list[Part]:
        raise NotImplementedError

    def _adopt(self, source: Snapshot | None, is_loaded: bool = False) -> None:
        """Have the next chunk resume from `source`, or from the very start."""
        self._source, self._position = source, source.position if source else 0
        self._can_take = False
        if source and source.parent:
            self.keeper.touch(source, self.owner)

    def _leave(self) -> None:
        """Let go of all that only computing needs."""
        self._can_take, self._source = False, None
        while self._spare:
            self.pool.unlock_part(self._spare.pop())

    def _is_lost(self, source: Snapshot) -> bool:
        return not self._has_kv(source.position)

    def _write(self, plan: StepPlan, first: int, end: int, step: int) -> None:
        """A back end may clear a page as it writes its first token. So a chunk that would write
        less of one than it holds puts those tokens, which only it attends to, in the lease's last.
        """
        size, slot = self.pool.page_size, self.slot
        last = end // size
        is_diverted = first <= last * size < end < self.num_computed
        if is_diverted:
            self.nodes[-1].num_filled = 0
            self.pool.note_freed(self.nodes[-1].page)  # a save may be waiting for what it held
            self.num_computed = min(self.num_computed, (len(self.nodes) - 1) * size)
        for node in self.nodes[first // size : last if is_diverted else -(-end // size)]:
            node.writer, node.step = self.sequence_id, step
            if node.num_pins:
                self.keeper.pins_rewritten_in = step
        if end > self.num_computed:
            self.fill(end, step)
        plan.page_updates += self.updates(slot)
        if is_diverted:
            plan.page_updates.append(PageUpdate(slot, last, [self.nodes[-1].page]))
            self.num_reported = min(self.num_reported, last)

    def _look(self) -> None:
        self.catch_up()
        if self._source and self._is_lost(self._source):
            self._adopt(None)
        if self.position < self.num_reusable and (found := self._deepest(self.position)):
            self._adopt(found)

    def _keep_at(self, position: int, is_guess: bool = False) -> None:
        if position < self.root.base * self.pool.page_size:
            return
        is_last = (self.stops.after(position) or len(self.tokens)) >= len(self.tokens)
        latest = self._used[-1].position if self._used and not is_last else 0
        rank = LEAST if is_guess else rank_of(self.pool.shape, position, latest)
        if snapshot := self._hung_at(position):
            self.keeper.touch(snapshot, self.owner)
        elif snapshot := self._take(position, rank):
            snapshot.is_guess = is_guess
        else:
            return
        snapshot.is_branch |= position in self.stops.branches
        self._used.append(snapshot)
        if self._used[0].is_common:  # or its users' own snapshots would outlast it
            self.keeper.touch(self._used[0], self.owner)
        if self._wants_to_hold(position):
            self._hold(snapshot)

    def _wants_to_hold(self, position: int) -> bool:
        return self.is_for_pin and position == self.num_reusable and not self.snapshots

    def _hold(self, snapshot: Snapshot) -> None:
        self.snapshots = sorted([*self.snapshots, snapshot], key=lambda each: each.position)
        for part in snapshot.parts:
            if part not in self._held:
                self._held[part] = None
                self.pool.lock(part, self.owner)

    def _held_earlier(self) -> list[Part]:
        return [part for part in self._held if part not in self.snapshots[-1].parts]

    def _cancel_load(self) -> None:
        if self._incoming:
            self._spare += self._incoming.parts
            self._incoming = None

    def _rank_path(self) -> None:
        """Of equals, the deeper is evicted first."""
        path, first = list(self._on_path(self.position)), self._used[0] if self._used else None
        start = self.system.position if self.system else 0
        for snapshot, rank in rank_path(self.pool.shape, path, first, self.stops, start).items():
            self.keeper.rank(snapshot, rank, self.owner)

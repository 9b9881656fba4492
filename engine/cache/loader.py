"""Copies KV and snapshots from a tier or a file into the pool, a bounded amount in each step."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain, islice, takewhile, zip_longest

from ..step import PageId, StepPlan
from ..tasks import TaskLoop
from .lease import Lease
from .pieces import Kind, Piece, PieceSizes
from .resumable import ResumableLease
from .saver import STEP_BYTES, Saver, loaded_pages
from .snapshots import Snapshot
from .tier import BlockMatch, KvBlock, KvSource, PageTier, Source, Wanted

READ_AHEAD_BYTES = 96 << 20  # or two pieces, if they are larger
MAX_READS = 16


@dataclass(slots=True, eq=False)
class Load:
    """What one lease has yet to read rather than compute."""

    wanted: Wanted
    matches: deque[BlockMatch]
    snapshot: Snapshot | None = None  # which the first of them are filling
    num_filled: int = 0  # tokens up to which it is filled
    num_resumable: int = 0  # without it

    def __bool__(self) -> bool:
        return bool(self.matches)

    def unread(self) -> Iterator[BlockMatch]:
        position = self.snapshot.position if self.snapshot else None
        return (m for m in self.matches if m.snapshot != position or m.end > self.num_filled)


@dataclass(slots=True)
class _Cargo:
    """What one step loads."""

    plan: StepPlan
    kv: list[bytes | memoryview] = field(default_factory=list)
    windows: list[bytes | memoryview] = field(default_factory=list)
    num_bytes: int = 0
    kv_pages: set[PageId] = field(default_factory=set)
    # Of `host_loads`: where the present lease's begin, and how many each lease may have.
    first_of_lease: int = 0
    share: int = 0

    def room(self, page_bytes: int) -> int:
        """In pages, of which the first always fits."""
        return max((STEP_BYTES - self.num_bytes) // page_bytes, int(not self.num_bytes))


class Loader:
    def __init__(
        self,
        sizes: PieceSizes,
        tasks: TaskLoop,
        saver: Saver,
        sources: Sequence[KvSource],
        host: PageTier | None = None,
    ) -> None:
        self._sizes = sizes
        self._tasks = tasks
        self._saver = saver
        self._sources, self._host = sources, host
        self._reads: dict[tuple[KvBlock, Kind], Future[bytes]] = {}  # one serves all who wait
        self.num_restored_tokens = self.num_host_restored_tokens = 0

    def find(self, lease: Lease, imported: list[BlockMatch]) -> Load:
        """What a sequence that was just admitted should read rather than compute."""
        tenant, end = lease.owner.tenant, lease.num_reusable
        is_held = isinstance(lease, ResumableLease) and lease.is_for_pin
        wanted = Wanted(lease.namespace, tenant, lease.tokens, 0, 0, end, is_held)
        return Load(wanted, deque(imported) or self._look_up(lease, wanted))

    def plan(self, plan: StepPlan, loads: list[tuple[Lease, Load]]) -> set[Lease]:
        """Load what has been read, and read on. Returns the leases that must wait for more."""
        if not loads and not self._reads:
            return set()
        cargo, fillers = _Cargo(plan), set()
        cargo.share = self._host.step_pages // len(loads) if self._host and loads else 0
        readers = []
        # Of those who want one snapshot, one fills it: whoever has begun.
        for lease, load in sorted(loads, key=lambda each: each[1].snapshot is None):
            cargo.first_of_lease = len(plan.host_loads)
            while match := self._next_match(lease, load):
                claim = load.matches[0].block, match.snapshot
                if match.snapshot and claim in fillers:
                    break
                if not self._load(cargo, lease, load, match):
                    fillers.add(claim)
                    readers.append(load)
                    break
        plan.loaded, plan.loaded_windows = b"".join(cargo.kv), b"".join(cargo.windows)
        waiting = {lease for lease, load in loads if self._next_match(lease, load)}
        self._read_ahead(readers)
        return waiting

    def _look_up(self, lease: Lease, wanted: Wanted) -> deque[BlockMatch]:
        if not self._sources:
            return deque()
        kv_start = lease.num_in_pool()
        start = lease.num_resumable() if isinstance(lease, ResumableLease) else kv_start
        wanted = wanted._replace(start=start, kv_start=kv_start)
        found = filter(None, (source.find(wanted) for source in self._sources))
        return deque(max(found, key=lambda matches: matches[-1].end, default=()))

    def _next_match(self, lease: Lease, load: Load) -> BlockMatch | None:
        """The match that holds what the lease needs next. Without one, it computes."""
        lease.catch_up()
        matches = load.matches
        while matches:
            match = next(load.unread())
            if match.snapshot:
                assert isinstance(lease, ResumableLease)
                is_done = lease.num_resumable() >= match.snapshot
                is_due = lease.num_in_pool() >= match.snapshot
            else:
                is_done = min(match.end, lease.num_reusable) <= lease.num_computed
                is_due = match.piece.start <= lease.num_computed
            if not is_done and match.block.state != "gone":
                return match if is_due else None
            if is_done or (match.read and not self._sizes.has_snapshots):
                _drop_first(load)
            else:  # it may have gone on to the disk, or another snapshot may be within reach
                load.matches = matches = self._look_up(lease, load.wanted)
                load.snapshot = None
        return None

    def _load(self, cargo: _Cargo, lease: Lease, load: Load, match: BlockMatch) -> bool:
        """False if it must wait for a later step."""
        if (data := self._data(match)) is None:
            return False
        if not match.snapshot:
            return self._load_kv(cargo, lease, match, data)
        assert isinstance(lease, ResumableLease)
        if load.snapshot is None:
            load.num_resumable = lease.num_resumable()
        snapshot = lease.open_snapshot(match.snapshot)
        if snapshot is None:
            _drop_first(load)
        elif snapshot is not load.snapshot:
            pages = {page for part in snapshot.parts for page in part.pages}
            if not pages.isdisjoint(loaded_pages(cargo.plan)):  # for one that was given up
                return False
            load.snapshot, load.num_filled = snapshot, 0
        else:
            fill = self._load_window if self._sizes.window else self._load_state
            if not (end := fill(cargo, snapshot, load.num_filled, match, data)):
                return False
            load.num_filled = end
            if end == snapshot.position:
                self._note_restored(lease, match, load.num_resumable, end)
                lease.add_snapshot(snapshot)
                _drop_first(load)
        return True

    def _data(self, match: BlockMatch) -> bytes | Source | None:
        """What was read of it, or its pages in host memory. None if it cannot be loaded yet."""
        if self._host and not match.read:
            return self._host.lend(match.block) if match.block.state == "stored" else None
        read = self._reads.get((match.block, match.piece.kind))
        # Loads overwrite evicted pages, so they keep to the pace at which those are written.
        return read.result() if read and read.done() and not self._saver.congested else None

    def _note_restored(self, lease: Lease, match: BlockMatch, start: int, end: int) -> None:
        if self._host and not match.read:
            self.num_host_restored_tokens += end - start
            if end == match.piece.end <= lease.max_stored:
                self._host.note_loaded(match.block)
        elif not match.is_imported:
            self.num_restored_tokens += end - start

    def _load_kv(
        self, cargo: _Cargo, lease: Lease, match: BlockMatch, data: bytes | Source
    ) -> bool:
        size = lease.pool.page_size
        start = lease.num_computed // size * size
        if lease.pages(start, start + 1)[0] in cargo.kv_pages:  # for another sequence
            return False
        rest = Piece(match.piece.kind, start, min(match.end, lease.num_reusable))
        if isinstance(data, Source):
            end = self._take_pages(cargo, data, rest, lease.pages(start, rest.end))
        elif end := self._take_rows(cargo, cargo.kv, match, data, rest, size):
            cargo.plan.page_loads += lease.pages(start, end)
        if not end:
            return False
        cargo.kv_pages.update(lease.pages(start, end))
        if not self._sizes.has_snapshots:
            self._note_restored(lease, match, lease.num_computed, end)
        lease.fill(end, None)
        return True

    def _load_window(
        self,
        cargo: _Cargo,
        snapshot: Snapshot,
        num_filled: int,
        match: BlockMatch,
        data: bytes | Source,
    ) -> int:
        """This and `_load_state` return how far the snapshot is filled now, or 0 for no room."""
        first, size = self._sizes.window_start(snapshot.position), self._saver.page_size
        rest = Piece("window", max(first, num_filled), match.end)
        unfilled = snapshot.window_pages[rest.start // size - first // size :]
        if isinstance(data, Source):
            return self._take_pages(cargo, data, rest, chain(*unfilled))
        if end := self._take_rows(cargo, cargo.windows, match, data, rest, size):
            cargo.plan.window_loads += unfilled[: -(-end // size) - rest.start // size]
        return end

    def _load_state(
        self,
        cargo: _Cargo,
        snapshot: Snapshot,
        num_filled: int,
        match: BlockMatch,
        data: bytes | Source,
    ) -> int:
        if isinstance(data, Source):
            return self._take_pages(cargo, data, match.piece, snapshot.state_pages)
        if cargo.plan.snapshot_loads and not cargo.room(len(data)):
            return 0
        cargo.plan.snapshot_loads.append((snapshot.state_pages, data))
        cargo.num_bytes += len(data)
        return snapshot.position

    def _take_pages(
        self, cargo: _Cargo, source: Source, rest: Piece, destinations: Iterable[PageId]
    ) -> int:
        """As much of `rest` as the lease's share of the step has room for. Returns its end."""
        assert self._host is not None
        size, loads = self._saver.page_size, cargo.plan.host_loads
        groups = source.cut(rest.start, rest.end, size).by_tokens(size)
        num_own = len(loads) - cargo.first_of_lease
        count = max((cargo.share - num_own) // len(groups[0]), int(not num_own))
        if not count or len(loads) >= self._host.step_pages:
            return 0
        loads += zip(chain(*groups[:count]), destinations, strict=False)
        return min(rest.end, (rest.start // size + count) * size)

    def _take_rows(
        self,
        cargo: _Cargo,
        rows: list[bytes | memoryview],
        match: BlockMatch,
        data: bytes,
        rest: Piece,
        size: int,
    ) -> int:
        """As much of `rest` as there is room for, in pages padded with zeros. Returns its end."""
        kind, start, end = rest
        row_bytes = self._sizes.row_bytes[kind]
        if not (room := cargo.room(size * row_bytes)):
            return 0
        end = min(end, (start // size + room) * size)
        begin, stop = ((at - match.piece.start) * row_bytes for at in (start, end))
        head, tail = bytes(start % size * row_bytes), bytes(-end % size * row_bytes)
        rows += head, memoryview(data)[begin:stop], tail
        cargo.num_bytes += len(head) + stop - begin + len(tail)
        return end

    def _read_ahead(self, loads: list[Load]) -> None:
        """Everyone's next block comes before anyone's second, so a long prefix delays no other."""
        queues = [
            takewhile(lambda match: match.block.state == "stored", islice(load.unread(), MAX_READS))
            for load in loads
        ]
        reads: dict[tuple[KvBlock, Kind], Future[bytes]] = {}
        num_bytes = 0
        for match in (match for level in zip_longest(*queues) for match in level if match):
            if match.read and (key := (match.block, match.piece.kind)) not in reads:
                num_bytes += self._sizes.num_bytes(match.piece)
                if len(reads) >= (2 if num_bytes > READ_AHEAD_BYTES else MAX_READS):
                    break
                reads[key] = self._reads.get(key) or self._tasks.spawn(match.read())
        self._reads = reads


def _drop_first(load: Load) -> None:
    """A block of KV, or all the blocks of a snapshot."""
    position = load.matches.popleft().snapshot
    while position and load.matches and load.matches[0].snapshot == position:
        load.matches.popleft()
    load.snapshot = None

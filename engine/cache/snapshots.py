"""The snapshots on the tree: where a model with a state or with windows can resume."""

from collections.abc import Callable, Iterator

from ..step import Slot, StateCopy, StepPlan
from .keys import TOKEN_BYTES, Key, pack
from .owner import Owner
from .part_queue import SPARE
from .pieces import Piece
from .pool import PagePool
from .tier import Source, Spill
from .tree import Holding, Node, Part, Root
from .tree import Snapshot as Snapshot
from .user_shares import COMMON


class Snapshots:
    """A snapshot is cached as long as all of its parts are, and it is they that are evicted."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self.system: Snapshot | None = None  # after the system prompt, for every namespace
        self.count = 0
        self.num_pages = 0
        self.num_recomputed_tokens = 0
        self.pins_rewritten_in = 0  # the last step that computed a pinned page again
        # Those that the coming step fills: from a slot's state, or else by its loads.
        self._unwritten: dict[Snapshot, Slot | None] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._unwritten)

    def hang(self, snapshot: Snapshot, parent: Node, tail: Key) -> None:
        """Its parts are locked, and `parent` has no snapshot after the same tokens."""
        snapshot.parent, snapshot.tail = parent, tail
        parent.snapshots = parent.snapshots or {}
        parent.snapshots[tail] = snapshot
        self.count += 1
        for part in snapshot.parts:
            self.num_pages += 0 if part.snapshots else part.size
            part.snapshots.append(snapshot)

    def write(self, snapshot: Snapshot, slot: Slot | None) -> None:
        self._unwritten[snapshot] = slot

    def plan(self, plan: StepPlan) -> None:
        """Last of all, since one that is evicted meanwhile is not taken."""
        for snapshot, slot in self._unwritten.items():
            if slot is not None:
                plan.snapshots.append(StateCopy(slot, snapshot.state_pages))
        self._unwritten.clear()

    def touch(self, snapshot: Snapshot, owner: Owner) -> None:
        """Put off its eviction, and queue it by its present rank."""
        if snapshot.parent is None:
            return
        if snapshot.user != owner.user:
            snapshot.user = COMMON
        for part in snapshot.parts:
            if not part.num_locks:
                self._pool.lock(part, owner)
                self._pool.unlock_part(part)
        if snapshot.user == COMMON:
            self._pool.shares.note_activity(Owner(owner.tenant, COMMON))

    def rank(self, snapshot: Snapshot, rank: int, owner: Owner) -> None:
        """Unless it is superseded, that counts as a use."""
        snapshot.rank = rank
        if rank != SPARE:
            self.touch(snapshot, owner)
            return
        for part in snapshot.parts:
            self._pool.requeue(part)

    def remove(self, snapshot: Snapshot) -> None:
        parent, snapshot.parent = snapshot.parent, None
        assert parent is not None
        assert parent.snapshots is not None
        del parent.snapshots[snapshot.tail]
        self._unwritten.pop(snapshot, None)
        self.count -= 1
        for part in snapshot.parts:
            part.snapshots.remove(snapshot)
            self.num_pages -= 0 if part.snapshots else part.size
            self._pool.requeue(part)
        self._pool.hasten((parent.holder(snapshot.tail) if snapshot.tail else None) or parent)

    def evict(self, victim: Holding, offer: Callable[[Spill], None] | None) -> None:
        """Free a cached page or part, with the snapshots that need it."""
        assert isinstance(victim, Node | Part)
        for snapshot in list(victim.dependents()):
            if offer and (spill := self.spill_of(snapshot)):
                offer(spill)
            self.remove(snapshot)
        if isinstance(victim, Node):
            parent = victim.parent
            self._pool.drop_cached(victim)
            if parent:
                self._pool.hasten(parent)
        elif victim.node:
            self._pool.set_window(victim.node, None)

    def invalidate(self, root: Root, tokens: list[int], writer: int) -> None:
        """Remove what lies on the path of `tokens` and may not be finite."""
        path = [root, *root.descend(self._pool.keys(tokens)[root.base :])]
        for snapshot in list(self.along(path, tokens, len(tokens))):
            if not (snapshot.is_finite or all(part.num_pins for part in snapshot.parts)):
                self.remove(snapshot)
        for node in [*path, *path[-1].children]:
            if node.window and node.window.writer == writer:
                self._pool.set_window(node, None)

    def along(
        self, path: list[Node], tokens: list[int], end: int, start: int = 0
    ) -> Iterator[Snapshot]:
        """Those after `start` and up to `end` of `tokens`, the deepest first.

        `path` is their root and leading whole pages. The KV of a snapshot's tail may be gone.
        """
        root, size = path[0], self._pool.page_size
        assert isinstance(root, Root)
        last = min(root.base + len(path) - 1, end // size)
        for index in range(last, max(root.base, start // size) - 1, -1):
            if snapshots := path[index - root.base].snapshots:
                key = pack(tokens[index * size : min((index + 1) * size - 1, end)])
                for length in range(len(key), -1, -TOKEN_BYTES):
                    if (snapshot := snapshots.get(key[:length])) and snapshot.position > start:
                        yield snapshot

    def spills(self) -> Iterator[Spill]:
        """Of all that are cached, roughly in eviction's order."""
        for part in list(self._pool.shares.queued_parts()):
            yield from filter(None, map(self.spill_of, list(part.snapshots)))

    def spill_of(self, snapshot: Snapshot) -> Spill | None:
        """None if it is of no use to a tier, or has been offered already."""
        node, pool = snapshot.parent, self._pool
        if not node or snapshot.spilled or snapshot.rank == SPARE or snapshot in self._unwritten:
            return None
        holder, path = node.holder(snapshot.tail) if snapshot.tail else None, []
        while node.parent is not None:
            path.append(node)
            node = node.parent
        if not (isinstance(node, Root) and pool.is_current(node)) or (snapshot.tail and not holder):
            return None
        if any(each.spilled for each in path):  # withheld, and it would be written with it
            return None
        path = pool.system[: node.base] + path[::-1]
        key = b"".join([each.key for each in path]) + snapshot.tail
        pages = [each.page for each in (*path, holder) if each]
        snapshot.spilled = True
        owner = None if snapshot.user == COMMON else snapshot.user
        tenant, start = snapshot.parts[-1].tenant, node.base * pool.page_size
        return Spill(node.namespace, key, pages, start, tenant, owner, [self.source_of(snapshot)])

    def source_of(self, snapshot: Snapshot) -> Source:
        end, window = snapshot.position, self._pool.shape.window
        start = max(end - window + 1, 0) if window else end - 1
        piece = Piece("window" if window else "state", start, end)
        return Source(piece, [page for part in snapshot.parts for page in part.pages])

"""Finds the snapshots that lie on a lease's path through the tree, and hangs new ones there."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from .keys import TOKEN_BYTES, Key, num_common_tokens, pack
from .lease import Lease
from .snapshots import Snapshots
from .tree import Node, Snapshot


@dataclass(slots=True, eq=False, kw_only=True)
class LeasePath(Lease):
    """The part of `ResumableLease` that knows the tree, but not where the sequence stands."""

    keeper: Snapshots
    system: Snapshot | None  # the system prompt's, if the tokens begin with that

    def num_common(self, other: Lease) -> int:
        """Leading tokens whose KV `other` could have from this one."""
        if other.root is not self.root:
            return 0
        mine, theirs, size = self.nodes, other.nodes, self.pool.page_size
        count = min(len(mine), len(theirs))
        start = size * bisect_left(range(count), True, key=lambda n: mine[n] is not theirs[n])
        rest = (pack(each.tokens[start : start + size - 1]) for each in (self, other))
        return min(start + num_common_tokens(*rest), self.max_stored, other.num_reusable)

    def _deepest(self, after: int) -> Snapshot | None:
        """The best to resume from, if there is one beyond `after`."""
        found, system = next(self._on_path(self.num_reusable, after), None), self.system
        if system and system is self.keeper.system:
            is_deeper = system.position > (found.position if found else after)
            if is_deeper and self._has_kv(system.position):
                return system
        return found

    def _on_path(self, end: int, start: int = 0) -> Iterator[Snapshot]:
        """Those that it has the KV for, the deepest first."""
        whole = min(self.num_shared, self.num_computed // self.pool.page_size)
        path = [self.root, *self.nodes[self.root.base : whole]]
        found = self.keeper.along(path, self.tokens, end, start)
        return (snapshot for snapshot in found if self._has_kv(snapshot.position))

    def _has_kv(self, position: int) -> bool:
        return position <= self.num_computed or self._holder(position) is not None

    def _holder(self, position: int, unless_step: int | None = None) -> Node | None:
        """A page whose copy brings its KV up to `position`."""
        index = position // self.pool.page_size
        if self.num_computed != index * self.pool.page_size or index > self.num_shared:
            return None
        holder = self.parent(index).holder(tail := self._tail(position), unless_step)
        if not holder and index == self.root.base and self.system and self.system.parent:
            return self.system.parent.holder(tail, unless_step)
        return holder

    def _hung_at(self, position: int) -> Snapshot | None:
        """It first enters its pages in the tree, as far as a snapshot at `position` needs them."""
        index, offset = divmod(position, self.pool.page_size)
        self.insert()
        is_private = offset and index == self.num_shared
        if is_private and len(self.nodes[index].key) < offset * TOKEN_BYTES:
            self.insert(with_partial_page=True)
        if self.system and self.system.position == position and self.system.parent:
            return self.system
        return (self.parent(index).snapshots or {}).get(self._tail(position))

    def _hang(self, snapshot: Snapshot) -> None:
        """Where `_hung_at` has found none."""
        parent = self.parent(snapshot.position // self.pool.page_size)
        self.keeper.hang(snapshot, parent, self._tail(snapshot.position))

    def _tail(self, position: int) -> Key:
        return pack(self.tokens[position - position % self.pool.page_size : position])

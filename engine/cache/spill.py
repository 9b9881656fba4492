"""Works out which of a tier's blocks a cached page belongs to."""

from collections.abc import Iterator
from typing import NamedTuple

from ..step import PageId
from .keys import TOKEN_BYTES, Key
from .pool import PagePool
from .tier import Spill
from .tree import Node, Root


class _Path(NamedTuple):
    """From the first token down to a node."""

    root: Root
    nodes: list[Node]
    key: Key
    pages: list[PageId]


class BlockFinder:
    """A prefix is evicted from its end on, so the path to one block gives that to the next."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._rest: _Path | None = None  # all before the block that it gave last

    def spill_of(self, node: Node, block_tokens: int) -> Spill | None:
        """The block that ends with a cached node, unless it has been offered already."""
        if node.spilled:
            return None
        path = self._rest if self._rest and self._rest.nodes[-1] is node else self._walk(node)
        if not (path and self._pool.is_current(path.root)):  # no match can find it any more
            return None
        root, nodes, key, pages = path
        size = self._pool.page_size
        start = (len(nodes) - 1) * size // block_tokens * block_tokens
        count = start // size
        for covered in nodes[count:]:
            covered.spilled = not covered.num_locks
        rest = _Path(root, nodes[:count], key[: start * TOKEN_BYTES], pages[:count])
        self._rest = rest if count and not nodes[count - 1].num_locks else None
        return Spill(root.namespace, key, pages, start, node.tenant, node.owner)

    def forget(self) -> None:
        """Nodes that have children may have left the tree."""
        self._rest = None

    def _walk(self, node: Node) -> _Path | None:
        nodes = []
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        if not isinstance(node, Root):
            return None
        nodes = self._pool.system[: node.base] + nodes[::-1]
        key = b"".join([each.key for each in nodes])
        return _Path(node, nodes, key, [each.page for each in nodes])


def withhold(path: list[Node], rest: Key, start: int, num_left: int) -> None:
    """Keep a prefix from the tier until it is used again, as if it had been offered.

    `path` is its root and whole pages, of which those from `start` on count. `rest` is its last,
    partial page. The `num_left` pages that follow the path lie in the block with its end.
    """
    for node in path[1 + start :]:
        node.spilled = True
    below = [n for n in path[-1].children if n.key.startswith(rest) or rest.startswith(n.key)]
    for _ in range(num_left):
        for node in below:
            node.spilled = True
        below = [child for node in below for child in node.children]


def all_spills(pool: PagePool, block_tokens: int) -> Iterator[Spill]:
    queued = list(pool.shares.queued())
    common: dict[Node, None] = {}  # pages of no one user, which come after all that needs them
    for node in queued:
        above, parent = [], node.parent
        while parent and parent.owner is None and not parent.num_locks and parent not in common:
            above.append(parent)
            parent = parent.parent
        common |= dict.fromkeys(reversed(above))
    blocks = BlockFinder(pool)
    for node in [*queued, *reversed(common)]:
        if spill := blocks.spill_of(node, block_tokens):
            yield spill

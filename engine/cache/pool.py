"""The KV pool's accounts: every page is free, cached or in use."""

from collections import OrderedDict

from ..step import PageId
from .tree import TOKEN_BYTES, Key, Node, pack

_NO_PAGE = -1


class PagePool:
    """Steps run in order, so a page can be handed out again while a launched step still uses it."""

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.page_size = page_size
        self.root = Node(_NO_PAGE)
        # A stack, so that memory that has been touched is used again before any that has not.
        self.free: list[PageId] = list(reversed(range(num_pages)))
        # Nodes without users, least recently used first. Whoever holds a node holds its parent and
        # lets go of the child first, so the first of these is always a leaf.
        self.cached: OrderedDict[Node, None] = OrderedDict()

    @property
    def num_available(self) -> int:
        return len(self.free) + len(self.cached)

    def keys(self, tokens: list[int]) -> list[Key]:
        """One key for each page of `tokens`; the last may be short."""
        packed, size = pack(tokens), self.page_size * TOKEN_BYTES
        return [packed[start : start + size] for start in range(0, len(packed), size)]

    def allocate(self) -> Node:
        """An empty page with one user, outside the tree. One must be available."""
        if not self.free:
            self.drop(self.cached.popitem(last=False)[0])
        return Node(self.free.pop())

    def hold(self, node: Node) -> None:
        if not node.num_users:
            del self.cached[node]
        node.num_users += 1

    def touch(self, node: Node) -> None:
        """Put off the eviction of a node whose parent is in use."""
        if not node.num_users:
            self.cached.move_to_end(node)

    def release(self, node: Node) -> None:
        node.num_users -= 1
        if node.num_users:
            return
        if node.num_filled == self.page_size or self._keep_partial(node):
            self.cached[node] = None
        else:
            self.drop(node)

    def drop(self, node: Node) -> None:
        node.unlink()
        self.free.append(node.page)

    def forget(self, tokens: list[int], writer: int) -> None:
        """Hide from all later matches the KV that `writer` computed for `tokens`."""
        parent = self.root
        for key in self.keys(tokens):
            for node in parent.children:
                if node.writer == writer:
                    node.unlink()  # what hangs below it is left for eviction
                    return
            child = parent.child(key)
            if child is None:
                return
            parent = child

    @staticmethod
    def _keep_partial(node: Node) -> bool:
        """Relist a partly filled page under just what it holds, unless a sibling holds that too."""
        parent, key = node.parent, node.key[: node.num_filled * TOKEN_BYTES]
        node.unlink()
        if parent is None or not key or parent.closest(key)[1] == node.num_filled:
            return False
        node.link(parent, key)
        return True

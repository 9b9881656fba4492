"""A radix tree of KV pages, with one page on each edge."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..step import PageId
from .keys import Key, key_of, num_common_tokens

NO_PAGE = -1


@dataclass(slots=True, eq=False)
class Node:
    """The one owner of a page. Only the modules of this folder touch it.

    A node whose key is a whole page can be shared and have children, even before it is filled, and
    no sibling has the same key. One with a shorter key can only be copied from.
    """

    page: PageId
    key: Key = b""  # the tokens that the page holds, or is going to
    parent: "Node | None" = field(default=None, repr=False)
    children: "list[Node]" = field(default_factory=list, repr=False)  # sorted by key
    num_locks: int = 1  # the leases that hold it; without any it is merely cached
    num_filled: int = 0  # tokens whose KV a planned step writes; 0 until the parent is full
    writer: int | None = None  # the sequence that filled it last
    step: int | None = None  # the step in which a chunk filled it last
    tenant: str = ""  # whose share it counts against
    owner: str | None = None  # which of that tenant's users; None if pinned or common to several
    num_pins: int = 0  # those of its locks that belong to pins
    is_finite: bool = False  # a token was drawn from it, so its KV is finite
    spilled: bool = False  # offered to the tier since it was last in use

    def link(self, parent: "Node", key: Key) -> None:
        if self.parent is not None:
            self.unlink()
        self.parent, self.key = parent, key
        if parent.children:
            insort(parent.children, self, key=key_of)
        else:
            parent.children.append(self)

    def unlink(self) -> None:
        if self.parent is not None:
            siblings = self.parent.children
            if len(siblings) == 1:  # as for nearly every page
                siblings.clear()
            else:
                del siblings[siblings.index(self, bisect_left(siblings, self.key, key=key_of))]
            self.parent = None

    def child(self, key: Key) -> "Node | None":
        children = self.children
        index = bisect_left(children, key, key=key_of) if len(children) > 1 else 0
        if index < len(children) and children[index].key == key:
            return children[index]
        return None

    def closest(self, key: Key, unless_step: int | None = None) -> "tuple[Node | None, int]":
        """The child that holds the most of `key`, and how many tokens that is.

        Children that were filled in `unless_step` are passed over.
        """
        best, most = None, 0
        # In sorted order the common prefix only shrinks with the distance from `key`.
        middle = bisect_left(self.children, key, key=key_of)
        for side in (range(middle, len(self.children)), range(middle - 1, -1, -1)):
            for index in side:
                child = self.children[index]
                if not child.num_filled or (unless_step is not None and child.step == unless_step):
                    continue
                common = num_common_tokens(child.key, key)
                if common <= most:
                    break
                if child.num_filled > most:
                    best, most = child, min(common, child.num_filled)
        return best, most

    def descend(self, keys: list[Key]) -> "Iterator[Node]":
        """The nodes below this one that spell out `keys`, as far as there are any."""
        node = self
        for key in keys:
            child = node.child(key)
            if child is None:
                return
            yield child
            node = child


@dataclass(slots=True, eq=False, weakref_slot=True)
class Root(Node):
    """Where a namespace's own pages begin, after the first `base` pages of the system prompt."""

    namespace: str = ""
    base: int = 0
    anchor: Node | None = field(default=None, repr=False)  # the last of those pages
    num_leases: int = 0

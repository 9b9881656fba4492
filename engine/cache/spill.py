"""Works out which of a tier's blocks a cached page belongs to."""

from collections.abc import Iterator

from .keys import Key
from .pool import PagePool
from .tier import Spill
from .tree import Node, Root


def spill_of(pool: PagePool, node: Node, block_tokens: int) -> Spill | None:
    """The block that ends with a cached node, unless it has been offered already."""
    if node.spilled:
        return None
    path = []
    while node.parent is not None:
        path.append(node)
        node = node.parent
    if not (isinstance(node, Root) and pool.is_current(node)):  # no match can find it any more
        return None
    path = pool.system[: node.base] + path[::-1]
    start = (len(path) - 1) * pool.page_size // block_tokens * block_tokens
    for covered in path[start // pool.page_size :]:
        covered.spilled = not covered.num_locks
    key = b"".join([each.key for each in path])
    pages = [each.page for each in path]
    return Spill(node.namespace, key, pages, start, path[-1].tenant, path[-1].owner)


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
    for node in [*queued, *reversed(common)]:
        if spill := spill_of(pool, node, block_tokens):
            yield spill

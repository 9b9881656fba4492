"""Works out which block holds a page of the tree."""

from collections.abc import Iterator
from typing import NamedTuple

from ....step import PageId
from ...pool import PagePool
from ...tree import Node, Root
from .index import Block, split


class Spill(NamedTuple):
    block: Block
    pages: list[PageId]


def spill_of(pool: PagePool, node: Node, block_tokens: int) -> Spill | None:
    """The block that ends with a cached node, unless it has been offered already."""
    if node.spilled:
        return None
    path = []
    while node.parent is not None:
        path.append(node)
        node = node.parent
    if not isinstance(node, Root):  # it was forgotten, as not finite
        return None
    path = pool.system[: node.base] + path[::-1]
    packed = b"".join([step.key for step in path])
    (block,) = split(node.namespace, packed, block_tokens, (len(path) - 1) * pool.page_size)
    block.owner = path[-1].owner
    nodes = path[block.start // pool.page_size :]
    for covered in nodes:
        covered.spilled = not covered.num_users
    return Spill(block, [covered.page for covered in nodes])


def all_spills(pool: PagePool, block_tokens: int) -> Iterator[Spill]:
    """For the whole cache, roughly in the order in which it would be evicted."""
    queued = list(pool.shares.queued())
    common: dict[Node, None] = {}  # pages of no one user, which come after all that needs them
    for node in queued:
        above, parent = [], node.parent
        while parent and parent.owner is None and not parent.num_users and parent not in common:
            above.append(parent)
            parent = parent.parent
        common |= dict.fromkeys(reversed(above))
    for node in [*queued, *reversed(common)]:
        if spill := spill_of(pool, node, block_tokens):
            yield spill

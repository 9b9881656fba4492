"""Finds the decoding sequences that share a long prefix, whose KV is then read once for all."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..batch import Ints, PageTable

MAX_GROUPS = 8
MIN_SHARED_PAGES = 16
# Cascade attention costs three more launches a layer. In tokens, so that all ranks decide alike.
MIN_SAVED_TOKENS = 16384


@dataclass(frozen=True, slots=True)
class Group:
    members: NDArray[np.intp]  # indices into the step's decodes
    num_pages: int  # at the start of each member's page table; all are full and only read


def find_groups(table: PageTable, slots: Ints, positions: Ints) -> list[Group]:
    """Disjoint groups, or none where they would not pay.

    There is one level of sharing. So it tries depths that double and takes the one that saves the
    most: long documents then win over the short system prompt that they all begin with.
    """
    full_pages = positions // table.page_size
    needed = MIN_SAVED_TOKENS / table.page_size
    if full_pages.sum() < needed:
        return []
    best: list[Group] = []
    depth = MIN_SHARED_PAGES
    while groups := _groups_at(depth, table, slots, full_pages):
        best = max(best, groups, key=_saved_pages)
        depth = max(2 * depth, min(group.num_pages for group in groups) + 1)
    return best if _saved_pages(best) >= needed else []


def _groups_at(depth: int, table: PageTable, slots: Ints, full_pages: Ints) -> list[Group]:
    """The largest groups whose members agree on page number `depth`."""
    deep = np.flatnonzero(full_pages >= depth)
    if len(deep) < 2:
        return []
    keys = table.pages[slots[deep], depth - 1]
    pages, counts = np.unique(keys, return_counts=True)
    groups = []
    for index in np.argsort(-counts, kind="stable")[: min(MAX_GROUPS, (counts > 1).sum())]:
        members = deep[keys == pages[index]]
        tables = table.pages[slots[members], : full_pages[members].min()]
        agree = np.append((tables == tables[0]).all(0), False)
        if num_pages := int(agree.argmin()):
            groups.append(Group(members, num_pages))
    return groups


def _saved_pages(groups: list[Group]) -> int:
    return sum((len(group.members) - 1) * group.num_pages for group in groups)

"""Chooses the prefixes that decoding sequences read in a launch of their own (cascade attention).

A prefix that several share is read once for all. And that launch splits a long prefix over the
whole card, which the launch of a large batch does not.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...common.batch import Ints, PageTable
from ..sizes import MAX_GROUPS, MAX_LONG, MAX_SHARED

MIN_SHARED_PAGES = 16
# Cascade attention costs three more launches a layer. In tokens, so that all ranks decide alike.
MIN_SAVED_TOKENS = 16384
SMALL_BATCH = 16  # up to here FlashInfer splits long contexts well itself, if it splits at all
MIN_LONG_TOKENS = 4096
UNSPLIT_SHARE = 1 / 8  # of the card's bandwidth, about, that the blocks of one sequence can draw


@dataclass(frozen=True, slots=True)
class PrefixGroup:
    members: NDArray[np.intp]  # indices into the step's decodes
    num_pages: int  # at the start of each member's page table; all are full and only read


def find_groups(
    table: PageTable, slots: Ints, positions: Ints, most_split_rows: int
) -> list[PrefixGroup]:
    """Disjoint groups, or none where they would not pay.

    FlashInfer splits no context of more than `most_split_rows` decodes. The groups order the rows,
    so every rank must be given the same number.
    """
    full_pages = positions // table.page_size
    shared = _shared_groups(table, slots, full_pages)
    if len(slots) <= min(SMALL_BATCH, most_split_rows) or positions.max() < MIN_LONG_TOKENS:
        return shared
    own_pages = full_pages.copy()
    for group in shared:
        own_pages[group.members] -= group.num_pages
    long = _long_rows(own_pages.astype(np.int64) * table.page_size)
    rest = [PrefixGroup(np.setdiff1d(group.members, long), group.num_pages) for group in shared]
    alone = [PrefixGroup(np.array([row]), int(full_pages[row])) for row in long]
    return [*(group for group in rest if len(group.members)), *alone][: most_groups(len(slots))]


def most_groups(num_rows: int) -> int:
    """FlashInfer takes narrower tiles the more runs a launch has, even if they are empty."""
    return min(num_rows // 2, MAX_GROUPS)


def _long_rows(lengths: NDArray[np.int64]) -> NDArray[np.intp]:
    """The rows that would still be reading their KV when all the shorter ones are done."""
    order = np.argsort(-lengths, kind="stable")[:MAX_LONG]
    longest = lengths[order]
    shorter = lengths.sum() - longest.cumsum()
    is_long = (longest >= MIN_LONG_TOKENS) & (longest > UNSPLIT_SHARE * shorter)
    return order[np.logical_and.accumulate(is_long)]


def _shared_groups(table: PageTable, slots: Ints, full_pages: Ints) -> list[PrefixGroup]:
    """There is one level of sharing. So it tries depths that double and takes the one that saves
    the most: long documents then win over the short system prompt that they all begin with."""
    needed = MIN_SAVED_TOKENS / table.page_size
    if full_pages.sum() < needed:
        return []
    best: list[PrefixGroup] = []
    depth = MIN_SHARED_PAGES
    while groups := _groups_at(depth, table, slots, full_pages):
        best = max(best, groups, key=_saved_pages)
        depth = max(2 * depth, min(group.num_pages for group in groups) + 1)
    return best if _saved_pages(best) >= needed else []


def _groups_at(depth: int, table: PageTable, slots: Ints, full_pages: Ints) -> list[PrefixGroup]:
    """The largest groups whose members agree on page number `depth`."""
    deep = np.flatnonzero(full_pages >= depth)
    if len(deep) < 2:
        return []
    keys = table.pages[slots[deep], depth - 1]
    pages, counts = np.unique(keys, return_counts=True)
    groups = []
    for index in np.argsort(-counts, kind="stable")[: min(MAX_SHARED, (counts > 1).sum())]:
        members = deep[keys == pages[index]]
        tables = table.pages[slots[members], : full_pages[members].min()]
        agree = np.append((tables == tables[0]).all(0), False)
        if num_pages := int(agree.argmin()):
            groups.append(PrefixGroup(members, num_pages))
    return groups


def _saved_pages(groups: list[PrefixGroup]) -> int:
    return sum((len(group.members) - 1) * group.num_pages for group in groups)

"""Ranks a conversation's snapshots by the work that they save for the room that they take."""

from .part_queue import GREATEST, LEAST, SPARE
from .shape import PoolShape
from .stops import Stops
from .tree import Snapshot

NUM_LATEST_KEPT = 2  # of a conversation's snapshots


def rank_of(shape: PoolShape, position: int, start: int) -> int:
    """Of one at `position`, without which a sequence would resume at `start`."""
    worth = (position - start) / (shape.page_size * shape.snapshot_size(position))
    return LEAST + sum(worth >= 4.0**-step for step in range(GREATEST - LEAST))


def rank_path(
    shape: PoolShape, path: list[Snapshot], first: Snapshot | None, stops: Stops, start: int
) -> dict[Snapshot, int]:
    """`path` has those of a sequence that has ended, from the deepest back to `start`.

    It resumed from `first`, or took that first. Earlier ones are superseded, unless it named them
    or others use them. One where the next turn is likely to resume is worth the whole conversation.
    """
    kept = [
        snapshot
        for depth, snapshot in enumerate(path)
        if depth < NUM_LATEST_KEPT
        or snapshot.position >= (first.position if first else 0)
        or snapshot.position in stops.named
        or snapshot.is_common
    ]
    likely = [each for each in kept if not each.is_guess][:1]
    likely += [each for each in kept if each.num_hits and each.position in stops.named]
    if first and first.is_guess:  # this conversation repeats its replies
        likely += kept[:1]

    ranks = dict.fromkeys(path, SPARE)
    for snapshot, before in zip(kept, [each.position for each in kept[1:]] + [start], strict=False):
        if snapshot in likely:
            ranks[snapshot] = rank_of(shape, snapshot.position, 0)
        elif snapshot is first and stops.is_chat and not snapshot.is_common:
            ranks[snapshot] = LEAST  # a chat names those that it will come back to
        else:
            ranks[snapshot] = rank_of(shape, snapshot.position, before)
    return ranks

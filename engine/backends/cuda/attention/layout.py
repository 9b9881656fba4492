"""Arranges a step's rows and pages the way the attention kernels want them."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ....step import StepPlan
from ...common.batch import Batch, Ints, PageTable
from ..sizes import MAX_GROUPS
from .sharing import PrefixGroup, find_groups, most_groups

Windows = frozenset[int | None]  # those of a model's layers; None: a layer sees every key


@dataclass(frozen=True, slots=True)
class Reads:
    """One attention launch: runs of consecutive query rows, each with the KV that it reads."""

    num_rows: Ints  # [runs]
    num_tokens: Ints  # [runs]
    pages: Ints  # of all the runs, end to end

    @staticmethod
    def of(table: PageTable, slots: Ints, num_rows: Ints, first_pages: Ints, ends: Ints) -> "Reads":
        """Each run reads its slot from page number `first_pages` up to position `ends`."""
        end_pages = -(-ends // table.page_size)
        start, stop = first_pages.min(), end_pages.max()
        columns = np.arange(start, stop, dtype=np.int32)
        wanted = (columns >= first_pages[:, None]) & (columns < end_pages[:, None])
        pages = table.pages[slots, start:stop][wanted]
        return Reads(num_rows, ends - first_pages * table.page_size, pages)


@dataclass(frozen=True, slots=True)
class BatchLayout:
    batch: Batch  # with its decodes reordered, then padded
    order: NDArray[np.intp]  # row i holds the plan's decode `order[i]`
    places: NDArray[np.int64]  # [rows] where each row's KV goes
    decodes: Reads | None  # without what `shared` covers
    shared: Reads | None  # covers the first rows; empty runs fill it up to `most_groups`
    recent: Reads | None  # the decodes again, for layers with a window; nothing is shared
    chunks: Reads | None

    @staticmethod
    def of(
        plan: StepPlan, table: PageTable, padding: list[int], windows: Windows, most_split_rows: int
    ) -> "BatchLayout":
        """`padding` holds a slot for each further row, which decodes at position 0."""
        slots = np.array(plan.decode_slots, np.int32)
        positions = np.array(plan.decode_positions, np.int32)
        room = most_split_rows - len(padding)  # FlashInfer counts the padding too
        groups = find_groups(table, slots, positions, room) if None in windows else []
        return BatchLayout.grouped(plan, table, padding, windows, groups)

    @staticmethod
    def grouped(
        plan: StepPlan,
        table: PageTable,
        padding: list[int],
        windows: Windows,
        groups: list[PrefixGroup],
    ) -> "BatchLayout":
        slots = np.array(plan.decode_slots + padding, np.int32)
        positions = np.array(plan.decode_positions + [0] * len(padding), np.int32)
        group_of, skipped = np.full_like(slots, MAX_GROUPS), np.zeros_like(slots)
        for index, group in enumerate(groups):
            group_of[group.members], skipped[group.members] = index, group.num_pages
        # Longest first: the GPU starts rows in order, and a long one started late ends alone.
        order = np.lexsort((-positions, group_of))
        slots, positions = slots[order], positions[order]
        batch = Batch.of(
            replace(plan, decode_slots=slots.tolist(), decode_positions=positions.tolist())
        )
        decodes = recent = chunks = None
        count, ends = batch.num_decodes, batch.starts + batch.counts
        if count and None in windows:
            decodes = Reads.of(table, slots, batch.counts[:count], skipped[order], ends[:count])
        if count and (widest := widest_of(windows)):
            first_pages = np.maximum(ends[:count] - widest, 0) // table.page_size
            recent = Reads.of(table, slots, batch.counts[:count], first_pages, ends[:count])
        if plan.chunks:
            rows = batch.counts[count:]
            chunks = Reads.of(table, batch.slots[count:], rows, np.zeros_like(rows), ends[count:])
        return BatchLayout(
            batch,
            order[: len(plan.decode_slots)],
            table.locate(batch.row_slots, batch.positions),
            decodes,
            _shared_reads(plan, table, groups, most_groups(count)) if groups else None,
            recent,
            chunks,
        )


def widest_of(windows: Windows) -> int:
    """0 if no layer has a window."""
    return max(window or 0 for window in windows)


def _shared_reads(plan: StepPlan, table: PageTable, groups: list[PrefixGroup], runs: int) -> Reads:
    slots, rows, pages = np.zeros((3, runs), np.int32)
    for index, group in enumerate(groups):
        slots[index] = plan.decode_slots[group.members[0]]
        rows[index], pages[index] = len(group.members), group.num_pages
    return Reads.of(table, slots, rows, np.zeros_like(rows), pages * table.page_size)

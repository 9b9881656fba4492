"""Arranges a step's rows and pages the way the attention kernels want them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from ....step import StepPlan
from ...common.batch import Batch, Ints, PageTable
from ..sizes import MAX_GROUPS
from .sharing import PrefixGroup, find_groups, most_groups

Windows = frozenset[int | None]  # those of a model's layers; None: a layer sees every key
FULL_LEVELS = ("decodes", "shared", "chunks")
WINDOW_LEVELS = ("recent_decodes", "recent_chunks")


@dataclass(frozen=True, slots=True)
class Reads:
    """One attention launch: runs of consecutive query rows, each with the KV that it reads."""

    num_rows: Ints  # [runs]
    num_tokens: Ints  # [runs]
    entries: NDArray[np.intp]  # where in a flattened page table their pages are, end to end

    @staticmethod
    def of(table: PageTable, slots: Ints, num_rows: Ints, first_pages: Ints, ends: Ints) -> "Reads":
        """Each run reads its slot from page number `first_pages` up to position `ends`."""
        counts = -(-ends // table.page_size) - first_pages
        firsts = slots.astype(np.intp) * table.pages.shape[1] + first_pages
        entries = (firsts - counts.cumsum() + counts).repeat(counts)
        entries += np.arange(len(entries))
        return Reads(num_rows, ends - first_pages * table.page_size, entries)

    def pages(self, table: PageTable) -> Ints:
        return table.pages.take(self.entries)

    def filled_up(self, runs: int) -> "Reads":
        """With empty runs."""
        more = 0, runs - len(self.num_rows)
        return Reads(np.pad(self.num_rows, more), np.pad(self.num_tokens, more), self.entries)


@dataclass(frozen=True, slots=True)
class BatchLayout:
    """A step with drafts has no chunks. All its rows sample, in their own order."""

    batch: Batch  # with its decodes reordered, then padded
    order: NDArray[np.intp]  # sequence i is the plan's decode `order[i]`
    draw_rows: NDArray[np.intp]  # the row of logits for each draw, as `Masks.draws` numbers them
    has_drafts: bool
    tables: Sequence[PageTable]
    # For layers without a window:
    decodes: Reads | None  # without what `shared` covers
    shared: Reads | None  # covers the first rows; empty runs fill it up to `most_groups`
    chunks: Reads | None
    # For layers with one. They share nothing, and read no page that lies behind it.
    recent_decodes: Reads | None
    recent_chunks: Reads | None

    @staticmethod
    def of(
        plan: StepPlan,
        tables: Sequence[PageTable],
        padding: list[int],
        windows: Windows,
        most_split_rows: int,
    ) -> "BatchLayout":
        """`padding` holds a slot for each further row, which decodes at position 0.

        Beside drafts those rows are one more sequence.
        """
        slots = np.array(plan.decode_slots, np.int32)
        positions = np.array(plan.decode_positions, np.int32)
        room = most_split_rows - len(padding[: 1 if plan.drafts else None])  # it counts too
        groups = find_groups(tables[0], slots, positions, room) if None in windows else []
        return BatchLayout.grouped(plan, tables, padding, windows, groups)

    @staticmethod
    def grouped(
        plan: StepPlan,
        tables: Sequence[PageTable],
        padding: list[int],
        windows: Windows,
        groups: list[PrefixGroup],
    ) -> "BatchLayout":
        assert not (plan.drafts and plan.chunks)
        drafts, num_padded = dict(plan.drafts), len(padding)
        if drafts and padding:
            drafts[len(plan.decode_slots)], padding = [0] * (num_padded - 1), padding[:1]
        slots = np.array(plan.decode_slots + padding, np.int32)
        positions = np.array(plan.decode_positions + [0] * len(padding), np.int32)
        group_of, skipped = np.full_like(slots, MAX_GROUPS), np.zeros_like(slots)
        for index, group in enumerate(groups):
            group_of[group.members], skipped[group.members] = index, group.num_pages
        # Longest first: the GPU starts rows in order, and a long one started late ends alone.
        order = np.lexsort((-positions, group_of))
        reordered = structs.replace(
            plan,
            decode_slots=slots[order].tolist(),
            decode_positions=positions[order].tolist(),
            drafts={new: drafts[old] for new, old in enumerate(order.tolist()) if old in drafts},
        )
        batch = Batch.of(reordered)
        first_rows = batch.first_rows[order.argsort()][: len(plan.decode_slots)]
        if drafts:
            batch = replace(batch, output_rows=np.arange(len(batch.tokens), dtype=np.int32))
            others = [first_rows[i] + 1 + np.arange(len(each)) for i, each in plan.drafts.items()]
        else:
            others = [np.arange(len(first_rows), batch.num_samples - num_padded)]
        table, count = tables[0], batch.num_decodes
        decodes = chunks = recent_decodes = recent_chunks = None
        if None in windows:
            first_pages = np.zeros_like(batch.slots)
            first_pages[:count] = skipped[order]
            decodes, chunks = _reads(table, batch, first_pages)
        if widest := widest_of(windows):
            first_pages = np.maximum(batch.starts + 1 - widest, 0) // table.page_size
            recent_decodes, recent_chunks = _reads(table, batch, first_pages)
        shared = _shared_reads(plan, table, groups, most_groups(count)) if groups else None
        reads = decodes, shared, chunks, recent_decodes, recent_chunks
        draw_rows = np.concatenate([first_rows, *others], dtype=np.intp)
        return BatchLayout(batch, order[: len(first_rows)], draw_rows, bool(drafts), tables, *reads)

    @property
    def num_decode_rows(self) -> int:
        return len(self.batch.tokens) if self.has_drafts else self.batch.num_decodes

    def filled_up(self, num_sequences: int) -> "BatchLayout":
        """With the runs that a graph of drafts has for so many sequences, and the padding."""
        runs = num_sequences + 1
        return replace(
            self,
            decodes=self.decodes and self.decodes.filled_up(runs),
            shared=self.shared and self.shared.filled_up(most_groups(runs)),
            recent_decodes=self.recent_decodes and self.recent_decodes.filled_up(runs),
        )

    def reads(self, levels: Sequence[str]) -> dict[str, Reads]:
        """Those that the step has."""
        return {level: reads for level in levels if (reads := getattr(self, level))}


def widest_of(windows: Windows) -> int:
    """0 if no layer has a window."""
    return max(window or 0 for window in windows)


def _reads(table: PageTable, batch: Batch, first_pages: Ints) -> list[Reads | None]:
    """Of the decodes and of the chunks."""
    columns = batch.slots, batch.counts, first_pages, batch.starts + batch.counts
    return [
        Reads.of(table, *(each[part] for each in columns)) if len(batch.slots[part]) else None
        for part in (slice(batch.num_decodes), slice(batch.num_decodes, None))
    ]


def _shared_reads(plan: StepPlan, table: PageTable, groups: list[PrefixGroup], runs: int) -> Reads:
    slots, rows, pages = np.zeros((3, runs), np.int32)
    counts = np.ones(len(plan.decode_slots), np.int32)
    for index, draft in plan.drafts.items():
        counts[index] += len(draft)
    for index, group in enumerate(groups):
        slots[index] = plan.decode_slots[group.members[0]]
        rows[index], pages[index] = counts[group.members].sum(), group.num_pages
    return Reads.of(table, slots, rows, np.zeros_like(rows), pages * table.page_size)

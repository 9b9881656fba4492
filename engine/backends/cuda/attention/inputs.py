"""A step's integers, sent to the device in one copy. Their addresses there never change."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .....ipc.sequences import EngineInfo
from ....step import MAX_SCORED_TOKENS
from ..sizes import MAX_GROUPS
from .layout import BatchLayout, Reads, Windows, widest_of

LEVELS = ("decodes", "shared", "recent", "chunks")
ALIGNMENT = 4  # values; Triton compiles a kernel anew for a pointer off a 16-byte boundary


class PageLists(NamedTuple):
    """`Reads` in FlashInfer's terms. All levels index the one array of pages."""

    qo_indptr: Tensor
    kv_indptr: Tensor
    last_page_len: Tensor
    seq_lens: Tensor


class Inputs:
    def __init__(self, info: EngineInfo, windows: Windows, device: torch.device) -> None:
        self._page_size = info.page_size
        runs = max(info.num_slots, MAX_GROUPS)
        rows = info.num_slots + info.max_prefill_length
        pages = -(-info.context_length // info.page_size)
        recent_pages = min(widest_of(windows) // info.page_size + 2, pages)
        sizes = {
            **{f"{level}.{name}": runs + 1 for level in LEVELS for name in PageLists._fields},
            **dict.fromkeys(("sample_slots", "draw_slots", "sample_positions", "is_grouped"), runs),
            "output_rows": runs + MAX_SCORED_TOKENS,
            **dict.fromkeys(("tokens", "positions", "places"), rows),
            "pages": info.num_slots * (pages + recent_pages),  # stays last
        }
        self._starts, total = {}, 0
        for name, size in sizes.items():
            self._starts[name] = total
            total += -(-size // ALIGNMENT) * ALIGNMENT
        self._device = torch.zeros(total, dtype=torch.int32, device=device)
        self._host = torch.empty(0)
        self.pages = self._device[self._starts["pages"] :]

    def send(self, layout: BatchLayout, draw_slot: int | None = None) -> None:
        """`draw_slot` stands in for every row's own in `draw_slots`."""
        batch, slots = layout.batch, layout.batch.sample_slots
        fields: dict[str, np.ndarray] = {
            "sample_slots": slots,
            "draw_slots": slots if draw_slot is None else np.full_like(slots, draw_slot),
            "sample_positions": batch.sample_positions,
            # A step without outputs keeps one row all the same: no kernel takes an empty grid.
            "output_rows": batch.output_rows if len(batch.output_rows) else np.zeros(1, np.int32),
            "tokens": batch.tokens,
            "positions": batch.positions,
            "places": layout.places,
        }
        pages: list[np.ndarray] = []
        for level in LEVELS:
            if reads := getattr(layout, level):
                lists = self._page_lists(reads, sum(map(len, pages)))
                fields |= {f"{level}.{n}": a for n, a in zip(PageLists._fields, lists, strict=True)}
                pages.append(reads.pages)
        if layout.shared:
            flags = np.arange(4 * batch.num_decodes) < layout.shared.num_rows.sum()
            fields["is_grouped"] = flags.view(np.int32)  # a byte for each row
        fields["pages"] = np.concatenate(pages)

        # Fresh pinned memory for each step: torch reuses it only once its copies have run.
        size = self._starts["pages"] + len(fields["pages"])
        self._host = torch.empty(size, dtype=torch.int32, pin_memory=True)
        staged = self._host.numpy()
        for name, values in fields.items():
            staged[self._starts[name] :][: len(values)] = values
        self._device[:size].copy_(self._host, non_blocking=True)

    def field(self, name: str, size: int, *, on_host: bool = False) -> Tensor:
        start = self._starts[name]
        return (self._host if on_host else self._device)[start : start + size]

    def page_lists(self, level: str, runs: int, *, on_host: bool = False) -> PageLists:
        sizes = zip(PageLists._fields, (runs + 1, runs + 1, runs, runs), strict=True)
        return PageLists(*(self.field(f"{level}.{n}", size, on_host=on_host) for n, size in sizes))

    def _page_lists(self, reads: Reads, first_page: int) -> tuple[np.ndarray, ...]:
        whole_pages, rest = np.divmod(reads.num_tokens - 1, self._page_size)
        return (
            np.concatenate(([0], reads.num_rows)).cumsum(),
            np.concatenate(([first_page], whole_pages + 1)).cumsum(),
            rest + 1,
            reads.num_tokens,
        )

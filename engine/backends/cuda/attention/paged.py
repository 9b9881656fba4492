"""Paged attention through FlashInfer: planned once a step, run once a layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from flashinfer import BatchDecodeWithPagedKVCacheWrapper as Decode
from flashinfer import BatchPrefillWithPagedKVCacheWrapper as Prefill
from torch import Tensor

from ..dtypes import Dtypes
from ..heads import Heads
from ..kernels.merge import Partial, merge
from ..pool import widened
from ..sizes import PAGE_SIZE, most_split_rows, workspace_bytes
from .inputs import Inputs
from .layout import FULL_LEVELS, WINDOW_LEVELS, BatchLayout


class _Key(NamedTuple):
    level: str
    heads: Heads
    graph_size: int | None
    has_drafts: bool

    @property
    def decodes(self) -> bool:
        """Whether each run is one row. With drafts, decodes attend as chunks do."""
        return self.level.endswith("decodes") and not self.has_drafts

    def pages(self, inputs: Inputs) -> Tensor:
        return inputs.recent_pages if self.heads.cache.window else inputs.pages


class _Wrapper:
    """One of FlashInfer's wrappers, for one level of a step's reads."""

    def __init__(self, wrapper: Any, key: _Key, dtypes: Dtypes, inputs: Inputs) -> None:
        self.run = wrapper.run
        self._wrapper, self._key, self._dtypes, self._inputs = wrapper, key, dtypes, inputs
        self._planned = torch.cuda.Event()
        self._frozen = False

    def plan(self, runs: int) -> None:
        if self._frozen:
            return
        # `plan` writes its schedule to a pinned buffer and only queues the copy. Without this
        # wait, a step that has not begun would get the schedule of the step after it.
        self._planned.synchronize()
        self._plan(runs, on_host=True)
        self._planned.record()

    def freeze(self, runs: int) -> None:
        """Plan for good. Unsplit, the schedule is one block a row whatever the lengths are, and
        the kernel reads those from the page lists on the device."""
        self._plan(runs, on_host=False, disable_split_kv=True)
        self._frozen = True

    def _plan(self, runs: int, *, on_host: bool, **options: bool) -> None:
        key, heads = self._key, self._key.heads
        lists = self._inputs.page_lists(key.level, runs, on_host=on_host)
        queries = () if key.decodes else (lists.qo_indptr,)
        if not key.decodes and key.level != "shared":
            options["causal"] = True
        self._wrapper.plan(
            *queries,
            lists.kv_indptr,
            key.pages(self._inputs),
            lists.last_page_len,
            heads.count,
            heads.cache.num_kv_heads,
            heads.width,
            PAGE_SIZE,
            q_data_type=self._dtypes.activations,
            kv_data_type=self._dtypes.kv,
            window_left=(heads.cache.window or 0) - 1,
            logits_soft_cap=heads.score_cap,
            seq_lens=lists.seq_lens,
            **options,
        )


@dataclass(slots=True)
class PlannedAttention:
    """A step's attention. Each forward pass through it starts with `rewind`."""

    _layout: BatchLayout
    _inputs: Inputs
    _wrappers: dict[Heads, dict[str, _Wrapper]]  # by level
    _window_table: int | None = None  # whose pages the plans read now

    def rewind(self) -> "PlannedAttention":
        self._window_table = None
        return self

    def __call__(
        self, q: Tensor, cache: Tensor, heads: Heads, table: int, sinks: Tensor | None
    ) -> Tensor:
        """`q` and the result are [rows, heads, `heads.width`]."""
        levels, count = self._wrappers[heads], self._layout.num_decode_rows
        if heads.cache.window and table != self._window_table:
            self._inputs.use_window_table(table, self._layout)
            self._window_table = table
        kv, out, shared = tuple(widened(cache)), torch.empty_like(q), levels.get("shared")
        needs_sums = bool(shared) or sinks is not None
        sums = q.new_empty(q.shape[:2], dtype=torch.float32) if needs_sums else None
        for level, wrapper in levels.items():
            if wrapper is not shared:
                rows = slice(count) if level.endswith("decodes") else slice(count, None)
                lse = None if sums is None else sums[rows]
                wrapper.run(q[rows], kv, out=out[rows], lse=lse, return_lse=needs_sums)
        if sums is None:
            return out
        prefix = None
        if shared and (reads := self._layout.shared):
            # A graph is captured with every row in a group. The device knows how many are now.
            grouped = q[: reads.num_rows.sum()]
            prefix = Partial(
                *shared.run(grouped, kv, out=torch.empty_like(grouped), return_lse=True)
            )
        merge(Partial(out, sums), prefix, self._inputs.field("num_grouped", 1), sinks)
        return out


class PagedAttention:
    def __init__(
        self, kinds: Sequence[Heads], dtypes: Dtypes, inputs: Inputs, num_rows: int
    ) -> None:
        """`num_rows` is the most that a step decodes, drafts included."""
        self._kinds, self._dtypes, self._inputs = kinds, dtypes, inputs
        device = inputs.pages.device
        self._num_sms = count_sms(device)
        size = max((workspace_bytes(heads, num_rows, self._num_sms) for heads in kinds), default=0)
        self._workspace = torch.zeros(size, dtype=torch.uint8, device=device)
        self._wrappers: dict[_Key, _Wrapper] = {}

    def plan(self, layout: BatchLayout, *, for_graph: bool) -> PlannedAttention:
        """For the layout that `inputs` sent last. A graph's batch size has wrappers of its own."""
        size = layout.num_decode_rows if for_graph else None
        wrappers = {heads: self._plan(layout, heads, size) for heads in self._kinds}
        return PlannedAttention(layout, self._inputs, wrappers)

    def _plan(self, layout: BatchLayout, heads: Heads, size: int | None) -> dict[str, _Wrapper]:
        # A window ends at another place in a shared prefix for each row, so it gets no cascade.
        levels = layout.reads(WINDOW_LEVELS if heads.cache.window else FULL_LEVELS)
        wrappers = {}
        for level, reads in levels.items():
            key = _Key(level, heads, size, layout.has_drafts)
            runs = len(reads.num_rows) if size else int((reads.num_rows > 0).sum())
            if key not in self._wrappers:
                self._wrappers[key] = self._new_wrapper(key, runs)
            wrappers[level] = self._wrappers[key]
            wrappers[level].plan(runs)
        return wrappers

    def _new_wrapper(self, key: _Key, runs: int) -> _Wrapper:
        level, heads, size, _ = key
        # A batch that fills the GPU is never split, which saves each step a plan and a merge.
        frozen = key.decodes and (size or 0) > most_split_rows(heads, self._num_sms)
        fixed = size is not None and not frozen
        lists = self._inputs.page_lists(level, runs)
        buffers = (lists.kv_indptr, key.pages(self._inputs), lists.last_page_len) if fixed else ()
        common = (self._workspace, "HND", fixed)
        if key.decodes:
            tensor_cores = True  # the other kernel takes only some ratios of heads to KV heads
            inner = Decode(*common, tensor_cores, *buffers, backend="fa2")
        else:
            inner = Prefill(*common, lists.qo_indptr if fixed else None, *buffers, backend="fa2")
        wrapper = _Wrapper(inner, key, self._dtypes, self._inputs)
        if frozen:
            wrapper.freeze(runs)
        return wrapper


def count_sms(device: torch.device) -> int:
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count

"""Paged attention through FlashInfer: planned once a step, run once a layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flashinfer
import torch
from flashinfer import BatchDecodeWithPagedKVCacheWrapper as Decode
from flashinfer import BatchPrefillWithPagedKVCacheWrapper as Prefill
from torch import Tensor

from ..sizes import PAGE_SIZE, workspace_bytes
from .heads import Heads
from .inputs import Inputs
from .layout import BatchLayout

# Takes q [rows, heads, head_dim], and a layer's cache and window.
Attend = Callable[[Tensor, Tensor, int | None], Tensor]
DECODE_LEVELS = ("decodes", "recent")


class _Key(NamedTuple):
    level: str
    window: int | None
    graph_size: int | None


class _Wrapper:
    """One of FlashInfer's wrappers, for one level of a step's reads."""

    def __init__(self, wrapper: Any, key: _Key, heads: Heads, inputs: Inputs) -> None:
        self.run = wrapper.run
        self._wrapper, self._key, self._heads, self._inputs = wrapper, key, heads, inputs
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
        heads, (level, window, _) = self._heads, self._key
        lists = self._inputs.page_lists(level, runs, on_host=on_host)
        queries = () if level in DECODE_LEVELS else (lists.qo_indptr,)
        if level == "chunks":
            options["causal"] = True
        self._wrapper.plan(
            *queries,
            lists.kv_indptr,
            self._inputs.pages,
            lists.last_page_len,
            heads.num_heads,
            heads.num_kv_heads,
            heads.head_dim,
            PAGE_SIZE,
            q_data_type=heads.dtype,
            kv_data_type=heads.kv_dtype,
            window_left=-1 if window is None else window - 1,
            seq_lens=lists.seq_lens,
            **options,
        )


class PagedAttention:
    def __init__(self, heads: Heads, inputs: Inputs, num_slots: int) -> None:
        self._heads, self._inputs = heads, inputs
        device = inputs.pages.device
        num_sms = torch.cuda.get_device_properties(device).multi_processor_count
        self._most_split_rows = heads.most_split_rows(device)
        shape = heads.num_heads, heads.num_kv_heads, heads.head_dim
        size = workspace_bytes(*shape, num_slots, num_sms)
        self._workspace = torch.zeros(size, dtype=torch.uint8, device=device)
        self._wrappers: dict[_Key, _Wrapper] = {}

    def plan(self, layout: BatchLayout, *, for_graph: bool) -> Attend:
        """For the layout that `inputs` sent last. A graph's batch size has wrappers of its own."""
        size = layout.batch.num_decodes if for_graph else None
        planned = {window: self._plan(layout, window, size) for window in self._heads.windows}
        return lambda q, cache, window: planned[window](q, cache)

    def _plan(
        self, layout: BatchLayout, window: int | None, size: int | None
    ) -> Callable[[Tensor, Tensor], Tensor]:
        def planned(level: str) -> _Wrapper | None:
            if not (reads := getattr(layout, level)):
                return None
            runs = len(reads.num_rows) if size else int((reads.num_rows > 0).sum())
            return self._planned(_Key(level, window, size), runs)

        # A window ends at another place in a shared prefix for each row, so it gets no cascade.
        decodes = planned("recent" if window else "decodes")
        shared = None if window else planned("shared")
        chunks, count = planned("chunks"), layout.batch.num_decodes
        num_grouped = int(layout.shared.num_rows.sum()) if layout.shared else 0

        def attend(q: Tensor, cache: Tensor) -> Tensor:
            kv, out = (cache[0], cache[1]), q.new_empty(q.shape)
            if decodes and shared:
                _, sums = decodes.run(q[:count], kv, out=out[:count], return_lse=True)
                # A graph is captured with every row in a group; the mask says which ones are now.
                rows = slice(num_grouped)
                prefix = shared.run(q[rows], kv, out=torch.empty_like(out[rows]), return_lse=True)
                mask = self._inputs.field("is_grouped", count).view(torch.bool)[rows]
                flashinfer.merge_state_in_place(out[rows], sums[rows], *prefix, mask)
            elif decodes:
                decodes.run(q[:count], kv, out=out[:count])
            if chunks:
                chunks.run(q[count:], kv, out=out[count:])
            return out

        return attend

    def _planned(self, key: _Key, runs: int) -> _Wrapper:
        if key not in self._wrappers:
            self._wrappers[key] = self._new_wrapper(key, runs)
        wrapper = self._wrappers[key]
        wrapper.plan(runs)
        return wrapper

    def _new_wrapper(self, key: _Key, runs: int) -> _Wrapper:
        level, _, size = key
        # A batch that fills the GPU is never split, which saves each step a plan and a merge.
        frozen = level in DECODE_LEVELS and size is not None and size > self._most_split_rows
        fixed = size is not None and not frozen
        lists = self._inputs.page_lists(level, runs)
        buffers = (lists.kv_indptr, self._inputs.pages, lists.last_page_len) if fixed else ()
        common = (self._workspace, "HND", fixed)
        if level in DECODE_LEVELS:
            tensor_cores = True  # the other kernel takes only some ratios of heads to KV heads
            inner = Decode(*common, tensor_cores, *buffers, backend="fa2")
        else:
            inner = Prefill(*common, lists.qo_indptr if fixed else None, *buffers, backend="fa2")
        wrapper = _Wrapper(inner, key, self._heads, self._inputs)
        if frozen:
            wrapper.freeze(runs)
        return wrapper

"""CUDA graphs of whole decode steps, for a few sizes, to which batches are padded."""

from collections.abc import Callable
from math import gcd
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...loading.rank_setup import ReportProgress
from ...step import StepPlan
from .attention.layout import BatchLayout
from .attention.sharing import PrefixGroup
from .forward import Computed, Forward
from .sizes import DraftShape
from .transfer import upload

CHECKED_TOKENS = 1024
CHECKED_VALUES = 4096  # of each row of logits, and of each state


class _Shape(NamedTuple):
    rows: int
    sequences: int
    has_drafts: bool


class _Graph(NamedTuple):
    forward: torch.cuda.CUDAGraph
    writes: Computed  # its one commit, if any, replays a second graph


class Graphs:
    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._shapes: list[_Shape] = []
        self._graphs: dict[tuple[_Shape, bool], _Graph] = {}  # and whether it is a cascade

    @torch.inference_mode()
    def capture(self, sizes: list[int], drafts: list[DraftShape], report: ReportProgress) -> None:
        forward, memory = self._forward, torch.cuda.graph_pool_handle()
        plain = [_Shape(size, size, False) for size in sizes]
        self._shapes = sorted(plain + [_Shape(*shape, True) for shape in drafts if sizes])
        forward.pool.pages[forward.info.num_pages] = 0
        for done, shape in enumerate(reversed(self._shapes), 1):  # the rest reuse its memory
            count = shape.sequences
            for is_cascade in [False, True][: 1 + (count > 1 and forward.can_cascade)]:
                plan = plan_with_drafts([forward.spare_slot] * count, shape.rows)
                plan.decode_positions = [forward.info.page_size * is_cascade] * count
                layout = self._lay_out(plan, shape, [PrefixGroup(np.arange(count), 1)] * is_cascade)
                self._graphs[shape, is_cascade] = self._record(layout, memory)
            report("capturing CUDA graphs", done, len(self._shapes))

    def drop(self) -> None:
        self._shapes, self._graphs = [], {}

    def replay(self, plan: StepPlan) -> tuple[BatchLayout, Computed] | None:
        """None if no graph holds the step. Its commits must run before another graph does."""
        rows, count, has_drafts = plan.num_decode_rows, len(plan.decode_slots), bool(plan.drafts)
        fitting = (
            shape
            for shape in self._shapes
            if shape.rows >= rows and shape.sequences >= count and shape.has_drafts == has_drafts
        )
        if plan.chunks or not (shape := next(fitting, None)):
            return None
        layout = self._lay_out(plan, shape)
        self._forward.prepare(layout, for_graph=True, awaits_masks=plan.awaits_masks)
        graph = self._graphs[shape, layout.shared is not None]
        graph.forward.replay()
        return layout, graph.writes

    @torch.inference_mode()
    def error(self) -> float:
        """The worst row's relative difference between any replay and the same step without a graph.

        Contexts are long enough to be split, unlike at capture. It overwrites the first pages
        and the states.
        """
        forward, info = self._forward, self._forward.info
        num_pages = min(CHECKED_TOKENS // info.page_size, forward.tables[0].pages.shape[1])
        pages = np.arange(num_pages) % info.num_pages
        for number, table in enumerate(forward.tables):
            table.pages[: info.num_slots, :num_pages] = np.roll(pages, number)
        reset = self._noise_filler(min(num_pages, info.num_pages))
        length, errors = num_pages * info.page_size, list[Tensor]()
        for (shape, is_cascade), graph in self._graphs.items():
            count = shape.sequences
            is_padded = shape.rows > 2 * count and not is_cascade
            plan = plan_with_drafts(list(range(count)), shape.rows - is_padded)
            # Rows at one position have the same token, and so write the same KV to its place.
            ends = np.cumsum([1 + len(plan.drafts.get(index, ())) for index in range(count)])
            positions = length - 1 - (ends.astype(np.int32) - 1) % (length // 2)
            plan.decode_positions = positions.tolist()
            tokens = upload(positions % info.vocab_size, forward.model.device)
            groups = [PrefixGroup(np.arange(count), num_pages // 2)] * is_cascade
            layout = self._lay_out(plan, shape, groups)
            reset(tokens)
            attend = forward.prepare(layout, for_graph=True)
            graph.writes.logits.zero_()
            graph.forward.replay()
            replayed = self._outcome(layout, graph.writes)
            reset(tokens)
            eager = self._outcome(layout, forward.compute(layout, attend))
            errors += (
                (a - b).norm(dim=1) / b.norm(dim=1).clamp(min=1e-6)
                for a, b in zip(replayed, eager, strict=True)
            )
        return float(torch.cat(errors).max())

    def _lay_out(
        self, plan: StepPlan, shape: _Shape, groups: list[PrefixGroup] | None = None
    ) -> BatchLayout:
        layout = self._forward.lay_out(plan, shape.rows - plan.num_decode_rows, groups)
        return layout.filled_up(shape.sequences) if shape.has_drafts else layout

    def _record(self, layout: BatchLayout, memory: Any) -> _Graph:
        attend = self._forward.prepare(layout, for_graph=True)
        # Whatever loads or compiles on first use does now.
        for commit in self._forward.compute(layout, attend).commits:
            commit()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, memory, capture_error_mode="thread_local"):
            logits, commits = self._forward.compute(layout, attend)
        if not commits:
            return _Graph(graph, Computed(logits, []))
        # What they read is let go after this, so the next graph to run may overwrite it.
        second = torch.cuda.CUDAGraph()
        with torch.cuda.graph(second, memory, capture_error_mode="thread_local"):
            for commit in commits:
                commit()
        return _Graph(graph, Computed(logits, [second.replay]))

    def _outcome(self, layout: BatchLayout, computed: Computed) -> list[Tensor]:
        """Some of the logits, and of what the commits leave if all drafts are accepted."""
        parts = [computed.logits[: len(layout.draw_rows), :CHECKED_VALUES]]
        for commit in computed.commits:
            commit()
        if computed.commits:
            states = self._forward.pool.paged_states[: len(layout.order)].flatten(1)
            parts.append(states[:, :: -(-states.shape[1] // CHECKED_VALUES)])
        return [part.float().nan_to_num() for part in parts]

    def _noise_filler(self, num_pages: int) -> Callable[[Tensor], None]:
        """Gives the first slots these tokens, and always the same states and first pages."""
        pool, generator = self._forward.pool, torch.Generator().manual_seed(0)
        page_size = self._forward.info.page_size
        period = gcd(*(page_size * layer.num_values for layer in pool.layout.layers))
        pages = pool.pages[:num_pages].unflatten(1, (-1, period))
        noise = torch.randn(num_pages, 1, period, generator=generator).to(pages.device, pages.dtype)
        state = torch.randn(pool.paged_states.shape[2], generator=generator).to(pages.device)

        def fill(tokens: Tensor) -> None:
            self._forward.sampler.last_tokens[: len(tokens)] = tokens
            pool.paged_states[: len(tokens)] = state
            pages.copy_(noise)

        return fill


def plan_with_drafts(slots: list[int], rows: int) -> StepPlan:
    """Decodes at position 0. The rows beyond one for each slot are drafts."""
    parts = np.array_split(np.arange(rows - len(slots)), len(slots))
    drafts = {index: part.tolist() for index, part in enumerate(parts) if len(part)}
    return StepPlan(decode_slots=slots, decode_positions=[0] * len(slots), drafts=drafts)

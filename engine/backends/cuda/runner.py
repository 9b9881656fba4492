"""Queues steps on the GPU. Only n-grams, and handing a result over, wait for the device."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import gcd

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from ....ipc.memory import ExpertCounts
from ....ipc.sequences import EngineInfo
from ...cache.spec import KvLayout
from ...loading.rank_setup import ReportProgress
from ...step import Masks, PendingStep, Slot, StepPlan, StepResult
from ..common.batch import PageTable
from ..common.kv_exchange import KvExchange
from .attention.inputs import Inputs
from .attention.layout import BatchLayout
from .attention.paged import PagedAttention, PlannedAttention
from .attention.sharing import PrefixGroup
from .dtypes import Dtypes
from .heads import Heads
from .host_pages import HostPages
from .kernels.chunks import Chunks
from .layers import CudaLayers, StepTensors
from .masks import Masker
from .pages import PageMover, Saved
from .pool import Pool
from .sampler import DeviceSampler, Scores
from .transfer import download, upload

CHECKED_TOKENS = 1024
CHECKED_LOGITS = 4096  # of each row


@dataclass(frozen=True, slots=True)
class CudaModel:
    """A loaded model, without the pool and graphs that each `CudaRunner` makes for it."""

    layers: CudaLayers
    forward: Callable[[], Tensor]
    kinds: list[Heads]
    has_indexers: bool  # their kernels read whole page tables, so the model gets no cascade
    dtypes: Dtypes
    kv_layout: KvLayout
    device: torch.device
    exchange: KvExchange
    most_split_rows: int  # the least of any rank's layers without a window


@dataclass(frozen=True, slots=True)
class _Drawn:
    """What a forward pass sends to the host."""

    tokens: Tensor  # on the host, by row
    rows: NDArray[np.intp]  # the row of each of the result's tokens
    logprobs: tuple[list[int], Scores] | None  # with their indices among the result's tokens
    prompt_logprobs: tuple[list[tuple[Slot, int]], Scores] | None

    def read(self) -> StepResult:
        result = StepResult(self.tokens.numpy()[self.rows].tolist())
        if self.logprobs:
            asking, scores = self.logprobs
            result.logprobs = dict(zip(asking, scores.read(), strict=True))
        if self.prompt_logprobs:
            owners, scores = self.prompt_logprobs
            values = iter(scores.read())
            result.prompt_logprobs = {slot: list(islice(values, count)) for slot, count in owners}
        return result


@dataclass(slots=True)
class _Pending:
    started: torch.cuda.Event
    saved: Saved
    finish: Callable[[Masks | None], _Drawn] | None  # queues what follows the forward pass
    expert_totals: Tensor | None  # on the host
    drawn: _Drawn | None = None
    ended: torch.cuda.Event | None = None

    @torch.inference_mode()
    def set_masks(self, masks: Masks | None) -> None:
        self.drawn = self.finish(masks) if self.finish else None
        self.finish, self.ended = None, _record_event()  # which lets go of the logits

    def result(self) -> StepResult:
        assert self.ended is not None
        self.ended.synchronize()
        result = self.drawn.read() if self.drawn else StepResult([])
        self.saved.read_into(result)
        if self.expert_totals is not None:
            result.experts = ExpertCounts(*self.expert_totals.tolist())
        result.seconds = self.started.elapsed_time(self.ended) / 1000
        return result


class CudaRunner:
    """One slot and one page beyond those of `info` take the rows that pad a graph's batch."""

    def __init__(self, info: EngineInfo, model: CudaModel) -> None:
        self.info, self._model = info, model
        self._windows, spare = model.kv_layout.windows, (info.num_pages + 1, info.num_slots + 1)
        self._pool = Pool(model.kv_layout, *spare, model.dtypes.kv, model.device)
        # Capturing a cascade takes a shared page and one more, however short the context is.
        roomy = replace(info, context_length=max(info.context_length, 2 * info.page_size))
        padded = replace(roomy, num_slots=info.num_slots + 1)
        self._tables = [PageTable(padded, table) for table in range(1 + info.num_window_tables)]
        for table in self._tables:
            table.pages[info.num_slots] = info.num_pages
        self._host = HostPages(info, self._pool.pages.view(torch.int32), self._tables)
        self._mover = PageMover(self._pool, model.exchange, model.dtypes.activations, self._host)
        self._inputs = Inputs(roomy, self._windows, model.device)
        self._attention = PagedAttention(model.kinds, model.dtypes, self._inputs, info.num_slots)
        self._sampler = DeviceSampler(info.num_slots + 1, info.vocab_size, model.device)
        self._masker = Masker(model.device)
        self._tokens = torch.zeros(info.num_slots, dtype=torch.int32, device=model.device)
        for feed in model.layers.ngram_feeds:
            feed.reserve(info.num_slots)
        self._graph_sizes: list[int] = []
        # By batch size and whether attention is a cascade. With the logits that it writes.
        self._graphs: dict[tuple[int, bool], tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    @torch.inference_mode()
    def capture(self, sizes: list[int], report: ReportProgress) -> None:
        """Record a whole decode step, from embedding to sampling, for each batch size."""
        self._graph_sizes = sorted(sizes)
        self._pool.pages[self.info.num_pages] = 0
        memory = torch.cuda.graph_pool_handle()
        for done, size in enumerate(reversed(self._graph_sizes), 1):  # the rest reuse its memory
            can_cascade = size > 1 and None in self._windows and not self._model.has_indexers
            for groups in [[], [PrefixGroup(np.arange(size), 1)]][: 1 + can_cascade]:
                positions = [self.info.page_size * len(groups)] * size
                plan = StepPlan(decode_slots=[self.info.num_slots] * size)
                plan.decode_positions = positions
                layout = BatchLayout.grouped(plan, self._tables, [], self._windows, groups)
                attend = self._prepare(layout, for_graph=True)
                self._compute(layout, attend)  # whatever loads or compiles on first use does now
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, memory, capture_error_mode="thread_local"):
                    self._graphs[size, bool(groups)] = graph, self._compute(layout, attend)
            report("capturing CUDA graphs", done, len(sizes))

    @torch.inference_mode()
    def graph_error(self) -> float:
        """The worst row's relative difference between any replay and the same step without a graph.

        Contexts are long enough to be split, unlike at capture. It overwrites the first pages
        and the states.
        """
        page_size, device = self.info.page_size, self._model.device
        num_pages = min(CHECKED_TOKENS // page_size, self._tables[0].pages.shape[1])
        for number, table in enumerate(self._tables):
            table.pages[: self.info.num_slots, :num_pages] = np.roll(np.arange(num_pages), number)
        reset = self._noise_filler(num_pages)
        length, errors = num_pages * page_size, []
        for (size, is_cascade), (graph, logits) in self._graphs.items():
            # Rows at one position have the same token, and so write the same KV to its place.
            positions = length - 1 - np.arange(size, dtype=np.int32) % (length // 4)
            tokens = upload(positions % self.info.vocab_size, device)
            groups = [PrefixGroup(np.arange(size), num_pages // 2)] if is_cascade else []
            plan = StepPlan(decode_slots=list(range(size)), decode_positions=positions.tolist())
            layout = BatchLayout.grouped(plan, self._tables, [], self._windows, groups)
            reset(tokens)
            attend = self._prepare(layout, for_graph=True)
            logits.zero_()
            graph.replay()
            replayed = logits[:, :CHECKED_LOGITS].float().nan_to_num()
            reset(tokens)
            eager = self._compute(layout, attend)[:, :CHECKED_LOGITS].float().nan_to_num()
            errors.append((replayed - eager).norm(dim=1) / eager.norm(dim=1).clamp(min=1e-6))
        return float(torch.cat(errors).max())

    def _noise_filler(self, num_pages: int) -> Callable[[Tensor], None]:
        """Gives the first slots these tokens, and always the same states and first pages."""
        pool, generator = self._pool, torch.Generator().manual_seed(0)
        period = gcd(*(self.info.page_size * layer.num_values for layer in pool.layout.layers))
        pages = pool.pages[:num_pages].unflatten(1, (-1, period))
        noise = torch.randn(num_pages, 1, period, generator=generator).to(pages.device, pages.dtype)
        state = torch.randn(pool.paged_states.shape[2], generator=generator).to(pages.device)

        def fill(tokens: Tensor) -> None:
            self._sampler.last_tokens[: len(tokens)] = tokens
            pool.paged_states[: len(tokens)] = state
            pages.copy_(noise)

        return fill

    def drop_graphs(self) -> None:
        self._graph_sizes, self._graphs = [], {}

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> PendingStep:
        for table in self._tables:
            table.update(plan)
        started = _record_event()
        if plan.admissions:
            self._sampler.admit(plan.admissions)
        try:
            saved = self._mover.move(plan)
            finish = self._run(plan) if plan.decode_slots or plan.chunks else None
        finally:
            self._host.join()
        cache = self._model.layers.expert_cache
        totals = download(cache.totals) if cache.num_experts else None
        pending = _Pending(started, saved, finish, totals)
        if not plan.awaits_masks:
            pending.set_masks(None)
        return pending

    def _run(self, plan: StepPlan) -> Callable[[Masks | None], _Drawn]:
        size = self._graph_size(plan)
        padding = [self.info.num_slots] * (size - len(plan.decode_slots) if size else 0)
        arguments = plan, self._tables, padding, self._windows
        if self._model.has_indexers:
            layout = BatchLayout.grouped(*arguments, [])
        else:
            layout = BatchLayout.of(*arguments, self._model.most_split_rows)
        attend = self._prepare(layout, for_graph=bool(size), awaits_masks=plan.awaits_masks)
        if size:
            graph, logits = self._graphs[size, layout.shared is not None]
            graph.replay()
        else:
            logits = self._compute(layout, attend)

        rows = np.arange(layout.batch.num_samples - len(padding))
        rows[layout.order] = np.arange(len(layout.order))
        return partial(self._finish, layout, rows, logits)

    def _finish(
        self, layout: BatchLayout, rows: NDArray[np.intp], logits: Tensor, masks: Masks | None
    ) -> _Drawn:
        if masks is not None:
            self._draw(self._masker.apply(logits[: len(rows)], masks, rows), "sample_slots")
        logprobs = self._score(layout, rows, logits)
        prompt_logprobs = self._score_prompts(layout, logits)
        return _Drawn(download(self._tokens), rows, logprobs, prompt_logprobs)

    def _graph_size(self, plan: StepPlan) -> int | None:
        index = bisect_left(self._graph_sizes, len(plan.decode_slots))
        return None if plan.chunks or index == len(self._graph_sizes) else self._graph_sizes[index]

    def _prepare(
        self, layout: BatchLayout, *, for_graph: bool, awaits_masks: bool = False
    ) -> PlannedAttention:
        # Graphs hold a draw. Ahead of its masks, a step makes that one for the padding slot.
        self._inputs.send(layout, self.info.num_slots if awaits_masks else None)
        attend = self._attention.plan(layout, for_graph=for_graph)
        for feed in self._model.layers.ngram_feeds:  # last, since it waits for the device
            feed.look_up(
                layout.batch, self._sampler.last_tokens, self._pool.states[feed.state_index]
            )
        return attend

    def _compute(self, layout: BatchLayout, attend: PlannedAttention) -> Tensor:
        """The forward pass and the draw. A graph replays this, so it depends on sizes alone."""
        batch, field, layers = layout.batch, self._inputs.field, self._model.layers
        rows, decodes, samples = len(batch.tokens), batch.num_decodes, batch.num_samples
        tokens, slots = field("tokens", rows), field("sample_slots", samples)
        torch.index_select(self._sampler.last_tokens, 0, slots[:decodes], out=tokens[:decodes])
        layers.expert_cache.admits = decodes == len(batch.slots)
        outputs = field("output_rows", len(batch.output_rows) or 1) if rows > decodes else None
        layers.step = StepTensors(
            tokens,
            field("positions", rows),
            self._inputs.places(rows),
            outputs,
            slots[:decodes],
            Chunks.of(batch, self._model.device) if self._pool.states else None,
            self._inputs.contexts(layout) if self._model.has_indexers else None,
            self._pool,
            attend.rewind(),
        )
        try:
            logits = self._model.forward()
        finally:
            del layers.step
        if samples:
            self._draw(logits[:samples], "draw_slots")
        return logits

    def _draw(self, logits: Tensor, slots: str) -> None:
        field, count = self._inputs.field, len(logits)
        positions = field("sample_positions", count)
        self._sampler.draw(logits, field(slots, count), positions, self._tokens)

    def _score(
        self, layout: BatchLayout, rows: NDArray[np.intp], logits: Tensor
    ) -> tuple[list[int], Scores] | None:
        counts = self._sampler.num_logprobs[layout.batch.sample_slots[rows]]
        asking = np.flatnonzero(counts >= 0)
        if not len(asking):
            return None
        picked = upload(rows[asking], self._model.device)
        scores = Scores.of(logits[picked], self._tokens[picked], counts[asking].tolist())
        return asking.tolist(), scores

    def _score_prompts(
        self, layout: BatchLayout, logits: Tensor
    ) -> tuple[list[tuple[Slot, int]], Scores] | None:
        batch = layout.batch
        if not batch.targets:
            return None
        slots = batch.row_slots[batch.output_rows[batch.num_samples :]]
        counts = self._sampler.num_prompt_logprobs[slots].tolist()
        targets = upload(np.array(batch.targets), self._model.device)
        return batch.scored, Scores.of(logits[batch.num_samples :], targets, counts)


def _record_event() -> torch.cuda.Event:
    """An event behind all that is queued so far."""
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event

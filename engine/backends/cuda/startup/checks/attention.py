"""Checks a layer's attention: prefill, decode, split, cascade and drafts."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import torch

from ......ipc.sequences import EngineInfo
from .....cache.spec import KvLayout
from .....loading.layers import AttentionShard
from .....models.common.specs import AttentionSpec
from .....step import Chunk, PageUpdate, StepPlan
from ....common.batch import PageTable
from ....reference.attention import attention_layer
from ...attention.inputs import Inputs
from ...attention.layout import BatchLayout
from ...attention.paged import PagedAttention, count_sms
from ...attention.sharing import PrefixGroup
from ...dtypes import Dtypes
from ...heads import Heads
from ...layers import CudaLayers, StepTensors
from ...pool import Pool
from ...sizes import PAGE_SIZE, DraftShape, most_split_rows
from .noise import Noise, row_errors

WINDOW = 3  # in place of the model's, which these few tokens would not fill
SCORE_CAP = 2.0  # likewise
GROWTH_PERIOD = 8  # likewise
LONG_PAGES = 32  # FlashInfer splits a context into parts of 8 pages or more

_PAGES = [[5, 2], [5, 0], [3, 1], [4]]  # the first two slots share a page
_PREFILL = StepPlan(
    page_updates=[PageUpdate(slot, 0, pages) for slot, pages in enumerate(_PAGES)],
    chunks=[Chunk(0, 0, [0] * 18, True), Chunk(1, 16, [0], True), Chunk(2, 0, [0] * 15, True)],
)
_MIXED = StepPlan(
    decode_slots=[2, 1, 0], decode_positions=[15, 17, 18], chunks=[Chunk(3, 0, [0] * 3, True)]
)
_FIRST_LONG_PAGE = 6
_LONG = LONG_PAGES * PAGE_SIZE + 5
_DRAFTS = DraftShape(rows=12, sequences=3)


def _steps(num_slots: int) -> Iterator[tuple[StepPlan, list[PrefixGroup]]]:
    """Plain decodes are planned as for a graph: first short, as at capture, and then long."""
    yield _PREFILL, []
    yield _MIXED, [PrefixGroup(np.array([1, 2]), 1)]
    first_own = _FIRST_LONG_PAGE + LONG_PAGES
    between = range(_FIRST_LONG_PAGE + 1, first_own)
    # A slot writes only to the page at both ends of its table.
    updates = [PageUpdate(s, 0, [first_own + s, *between, first_own + s]) for s in range(num_slots)]
    for size, position, groups in (
        (2, 1, []),
        (2, _LONG, []),  # split
        (num_slots, 1, []),
        (num_slots, _LONG, []),  # under the frozen plan
        (3, _LONG, [PrefixGroup(np.array([1]), LONG_PAGES)]),
    ):
        slots, positions = list(range(size)), [position] * size
        yield StepPlan(page_updates=updates, decode_slots=slots, decode_positions=positions), groups


def _draft_steps() -> Iterator[tuple[StepPlan, list[PrefixGroup]]]:
    """They follow `_steps`. Those without a cascade are planned as for one graph."""
    for positions, lengths, groups in (
        ([1, 1, 1], [3, 3, 3], []),
        ([_LONG, 2], [7], []),  # split, with padding and an empty run
        ([3, _LONG], [1, 5], [PrefixGroup(np.array([1]), LONG_PAGES)]),
    ):
        slots, drafts = list(range(len(positions))), dict(enumerate([0] * n for n in lengths))
        yield StepPlan(decode_slots=slots, decode_positions=positions, drafts=drafts), groups


@torch.inference_mode()
def attention_error(
    spec: AttentionSpec, dtypes: Dtypes, device: torch.device, with_drafts: bool = False
) -> float:
    """The layer is the second of two. All of the first's KV is NaN, and so is its window table."""
    noise = Noise(dtypes.activations)
    shard = sample_shard(spec, noise)
    cache, heads = shard.cache, Heads(shard.num_heads, shard.cache, shard.score_cap)
    kv_layout = KvLayout((cache, cache), num_window_tables=2 if cache.window else 0)
    num_slots = max(most_split_rows(heads, count_sms(device)) + 1, len(_PAGES))
    info = EngineInfo(
        backend="",
        vocab_size=1,
        context_length=(LONG_PAGES + 1) * PAGE_SIZE,
        num_pages=_FIRST_LONG_PAGE + LONG_PAGES + num_slots,
        page_size=PAGE_SIZE,
        num_slots=num_slots,
        max_prefill_length=3 * PAGE_SIZE,
        num_window_tables=kv_layout.num_window_tables,
        max_draft_rows=_DRAFTS.rows,
    )
    table, unused = PageTable(info), PageTable(info)
    unused.pages[:] = info.num_pages
    tables, windows = [unused, unused, table] if cache.window else [table], kv_layout.windows
    inputs = Inputs(info, windows, device)
    attention = PagedAttention([heads], dtypes, inputs, max(num_slots, _DRAFTS.rows))
    pool = Pool(kv_layout, info.num_pages + 1, 0, dtypes.kv, device)
    stored = noise(*pool.caches[1][:, :-1].shape).to(dtypes.kv)
    pool.pages.fill_(torch.nan)
    pool.caches[1][:, :-1] = stored.to(device)
    kv = stored.transpose(2, 3).flatten(1, 2).clone()  # the reference's
    layers = CudaLayers(device, dtypes.activations, 0)
    layer, reference = layers.attention(shard), attention_layer(shard, torch.tensor)

    errors = []
    for plan, groups in chain(_steps(num_slots), _draft_steps() if with_drafts else ()):
        table.update(plan)
        padding = [num_slots - 1] * (_DRAFTS.rows - plan.num_decode_rows if plan.drafts else 0)
        layout = BatchLayout.grouped(plan, tables, padding, windows, [] if cache.window else groups)
        if plan.drafts:
            layout = layout.filled_up(_DRAFTS.sequences)
        inputs.send(layout)
        rows = len(layout.batch.tokens)
        positions, places = inputs.field("positions", rows), inputs.places(rows)
        attend = attention.plan(layout, for_graph=not (plan.chunks or groups))
        unread = positions  # neither tokens nor slots
        layers.step = StepTensors(unread, positions, places, None, unread, None, None, pool, attend)
        qkv = noise(rows, shard.num_heads * cache.head_dim + shard.stores * cache.num_values)
        contexts = list(map(torch.from_numpy, table.contexts(layout.batch)))
        expected = reference(qkv, layout.batch, contexts, kv)
        errors.append(row_errors(layer(qkv.to(device, dtypes.activations)), expected))
    return float(torch.cat(errors).max())


def sample_shard(spec: AttentionSpec, noise: Noise) -> AttentionShard:
    """With the features of `spec`, and numbers that make each of them matter."""
    dim, growth = spec.cache.head_dim, spec.query_growth
    pairs = len(spec.rope.frequencies(dim)) if spec.rope else 0
    q_norm, k_norm = noise(2, dim, scale=0.25, mean=1).numpy()
    return AttentionShard(
        cache_index=1,
        num_heads=spec.num_heads,
        cache=replace(spec.cache, window=spec.cache.window and WINDOW),
        frequencies=0.8 ** np.arange(pairs, dtype=np.float32),
        qk_norm=(q_norm, k_norm) if spec.qk_norm else None,
        eps=1e-6,
        scale=0.8 * dim**-0.5,
        rotary_gain=1.0 if 2 * pairs == dim else 1.2,
        v_norm=spec.v_norm,
        stores=spec.kv_source is None,
        score_cap=spec.score_cap and SCORE_CAP,
        sinks=noise(spec.num_heads, scale=2, mean=2).numpy() if spec.has_sinks else None,
        query_growth=growth and growth._replace(period=GROWTH_PERIOD),
    )

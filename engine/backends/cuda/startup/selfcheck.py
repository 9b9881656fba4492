"""Compares attention with the reference on a few steps, since a wrong build fails silently."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from .....ipc.sequences import EngineInfo
from ....cache.spec import CacheSpec, KvLayout
from ....loading.layers import AttentionShard
from ....step import Chunk, PageUpdate, StepPlan
from ...common.batch import PageTable
from ...reference.attention import attention_layer
from ..attention.heads import Heads
from ..attention.inputs import Inputs
from ..attention.layout import BatchLayout
from ..attention.paged import PagedAttention
from ..attention.sharing import PrefixGroup
from ..layers import CudaLayers, StepTensors
from ..sizes import PAGE_SIZE

TOLERANCE = 0.03  # bfloat16 rounding comes to under 0.01, and a misplaced key to over 0.1
WINDOW = 3  # in place of the model's, which these few tokens would not fill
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


def _steps(num_slots: int) -> Iterator[tuple[StepPlan, list[PrefixGroup]]]:
    """Plain decodes are planned as for a graph: first short, as at capture, and then long."""
    yield _PREFILL, []
    yield _MIXED, [PrefixGroup(np.array([1, 2]), 1)]
    first_own = _FIRST_LONG_PAGE + LONG_PAGES
    between = range(_FIRST_LONG_PAGE + 1, first_own)
    # A slot writes only to the page at both ends of its table.
    updates = [PageUpdate(s, 0, [first_own + s, *between, first_own + s]) for s in range(num_slots)]
    long = LONG_PAGES * PAGE_SIZE + 5
    for size, position, groups in (
        (2, 1, []),
        (2, long, []),  # split
        (num_slots, 1, []),
        (num_slots, long, []),  # under the frozen plan
        (3, long, [PrefixGroup(np.array([1]), LONG_PAGES)]),
    ):
        slots, positions = list(range(size)), [position] * size
        yield StepPlan(page_updates=updates, decode_slots=slots, decode_positions=positions), groups


@torch.inference_mode()
def attention_error(heads: Heads, device: torch.device, *, qk_norm: bool) -> float:
    """The worst row's relative error, over prefill, decode, split and cascade attention."""
    heads = replace(heads, windows=frozenset(window and WINDOW for window in heads.windows))
    generator = torch.Generator().manual_seed(0)
    dim, width = heads.head_dim, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim
    weights = (1 + torch.randn(2, dim, generator=generator) / 4).to(heads.dtype).float().numpy()
    frequencies = 0.8 ** np.arange(dim // 2, dtype=np.float32)
    norms = (weights[0], weights[1]) if qk_norm else None
    caches = [CacheSpec(heads.num_kv_heads, dim, window) for window in heads.windows]
    specs = [
        AttentionShard(0, heads.num_heads, cache, frequencies, norms, 1e-6, 0.8 * dim**-0.5)
        for cache in caches
    ]
    num_slots = max(heads.most_split_rows(device) + 1, len(_PAGES))
    info = EngineInfo(
        backend="",
        vocab_size=1,
        context_length=(LONG_PAGES + 1) * PAGE_SIZE,
        num_pages=_FIRST_LONG_PAGE + LONG_PAGES + num_slots,
        page_size=PAGE_SIZE,
        num_slots=num_slots,
        max_prefill_length=3 * PAGE_SIZE,
    )
    table, inputs = PageTable(info), Inputs(info, heads.windows, device)
    attention, layers = PagedAttention(heads, inputs, num_slots), CudaLayers(device, heads.dtype, 0)
    pool = heads.new_pool(KvLayout((caches[0],)), info.num_pages, device)
    noise = torch.randn(pool.shape, generator=generator).to(heads.kv_dtype)
    pool.copy_(noise)
    kv = noise[0].transpose(2, 3).flatten(1, 2)  # the reference's

    errors = []
    for plan, groups in _steps(num_slots):
        table.update(plan)
        layout = BatchLayout.grouped(
            plan, table, [], heads.windows, groups if None in heads.windows else []
        )
        inputs.send(layout)
        rows, field = len(layout.places), inputs.field
        tokens, positions, places = (field(n, rows) for n in ("tokens", "positions", "places"))
        attend = attention.plan(layout, for_graph=not (plan.chunks or groups))
        layers.step = StepTensors(tokens, positions, places, None, pool, attend)
        qkv = torch.randn(rows, width, generator=generator).to(heads.dtype)
        contexts = list(map(torch.from_numpy, table.contexts(layout.batch)))
        for spec in specs:
            expected = attention_layer(spec, torch.tensor)(qkv.float(), layout.batch, contexts, kv)
            actual = layers.attention(spec)(qkv.to(device, copy=True)).cpu()
            errors.append((actual - expected).norm(dim=1) / expected.norm(dim=1))
    return float(torch.cat(errors).max())

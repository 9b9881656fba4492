"""Checks attention with an indexer, on contexts within its budget and beyond it.

Rounding gives a row another group at a near tie. So the choices are compared on their own, and
the reference then attends to the groups that our kernels chose.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ......ipc.sequences import EngineInfo
from .....cache.spec import KvLayout
from .....loading.layers import IndexerShard
from .....models.common.specs import AttentionSpec, IndexerSpec
from .....step import Chunk, StepPlan
from ....common.batch import PageTable
from ....reference.attention import attention_layer
from ....reference.indexer import indexer_layer
from ...attention.inputs import Inputs
from ...attention.layout import BatchLayout
from ...attention.paged import PlannedAttention
from ...dtypes import Dtypes
from ...kernels import sparse
from ...kernels.indexer import choose_groups
from ...layers import CudaLayers, StepTensors
from ...pool import Pool
from ...sizes import PAGE_SIZE
from .attention import sample_shard
from .noise import Noise, row_errors

SLOTS = 3


@torch.inference_mode()
def sparse_error(spec: AttentionSpec, dtypes: Dtypes, device: torch.device) -> float:
    """Of the outputs, of what the indexer stores, and the share of its choices that differ."""
    index, noise, dtype = spec.indexer, Noise(dtypes.activations), dtypes.activations
    assert index is not None
    shard, (q_norm, k_norm) = sample_shard(spec, noise), noise(2, index.head_dim, mean=2).numpy()
    indexer = IndexerShard(0, index, shard.frequencies, shard.rotary_gain, (q_norm, k_norm))
    info, steps = _steps(index)
    table, kv_layout = PageTable(info), KvLayout((index.cache, shard.cache))
    table.pages[:] = np.random.default_rng(0).permutation(info.num_pages).reshape(SLOTS, -1)
    inputs = Inputs(info, kv_layout.windows, device)
    pool, layers = Pool(kv_layout, info.num_pages, 0, dtype, device), CudaLayers(device, dtype, 0)
    keys, kv = (_by_place(cache.copy_(noise(*cache.shape))) for cache in pool.caches)

    errors = []
    for plan in steps:
        layout = BatchLayout.grouped(plan, [table], [], kv_layout.windows, [])
        inputs.send(layout)
        batch, contexts, rows = layout.batch, inputs.contexts(layout), len(layout.batch.tokens)
        unread, places = contexts.positions, inputs.places(rows)
        unplanned = PlannedAttention(layout, inputs, {})
        layers.step = StepTensors(
            unread, contexts.positions, places, None, unread, None, contexts, pool, unplanned
        )
        qkv = noise(rows, shard.num_heads * shard.cache.head_dim + shard.cache.num_values)
        qk = noise(rows, (index.num_heads + 1) * index.head_dim)
        own_qk = qk.to(device, dtype)
        actual = layers.indexed_attention(shard, indexer)(qkv.to(device, dtype), own_qk)
        chosen = choose_groups(own_qk, places[0], contexts, pool.caches[0], layers.indexer(indexer))

        sequences = list(map(torch.from_numpy, table.contexts(batch)))
        parts = zip(chosen.cpu().split(batch.counts.tolist()), sequences, strict=True)
        seen = [partial(_visible, own, index.group, len(each)) for own, each in parts]
        wanted = indexer_layer(indexer, torch.tensor)(qk, batch, sequences, keys)
        expected = attention_layer(shard, torch.tensor)(qkv, batch, sequences, kv, seen)
        spans = zip(batch.starts.tolist(), map(len, sequences), strict=True)
        missed = [
            (ours(*span) & ~theirs(*span)[:, : span[1]]).sum() / ours(*span).sum()
            for ours, theirs, span in zip(seen, wanted, spans, strict=True)
        ]
        stored = row_errors(
            *(each.transpose(0, 1).flatten(1) for each in (_by_place(pool.caches[0]), keys))
        )
        errors += [row_errors(actual, expected).max(), stored.max(), torch.stack(missed).mean()]
    return float(torch.stack(errors).max())


def _steps(index: IndexerSpec) -> tuple[EngineInfo, list[StepPlan]]:
    """The first has too many rows to be split, and crosses the end of the budget."""
    rows, budget = sparse.FEW_ROWS + 1, index.top_k * index.group
    chunks = [Chunk(0, 3 * budget + 2, [0] * rows, True), Chunk(1, budget - 1, [0] * 9, True)]
    decodes = StepPlan(decode_slots=[2, 1, 0], decode_positions=[0, 2 * budget, 3 * budget - 1])
    pages = (3 * budget + rows + 9) // PAGE_SIZE + 1
    info = EngineInfo(
        backend="",
        vocab_size=1,
        context_length=pages * PAGE_SIZE,
        num_pages=SLOTS * pages,
        page_size=PAGE_SIZE,
        num_slots=SLOTS,
        max_prefill_length=rows + 9,
    )
    return info, [StepPlan(decode_slots=[2], decode_positions=[2], chunks=chunks), decodes]


def _by_place(cache: Tensor) -> Tensor:
    """A copy in the reference's layout."""
    return cache.transpose(2, 3).flatten(1, 2).to("cpu", torch.float32, copy=True)


def _visible(chosen: Tensor, group: int, length: int, first: int, last: int) -> Tensor:
    """The reference's `Visibility`, for a sequence whose last rows made these choices."""
    own, keys = torch.arange(first, last)[:, None], torch.arange(length)
    lists = chosen[first - length + len(chosen) :][: len(own)]
    is_listed = torch.arange(lists.shape[1]) <= (own + 1) // group
    groups = torch.zeros(len(own), length // group + 2, dtype=torch.bool)
    groups.scatter_(1, torch.where(is_listed, lists, groups.shape[1] - 1).long(), True)
    return groups[:, keys // group] & (keys <= own)

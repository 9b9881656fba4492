"""A model's layers in plain torch."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...distributed import collectives
from ...loading.formats.matrix import Matrix, Weight
from ...loading.layers import AttentionShard, ExpertsShard
from ...loading.memory import MemoryNeeds
from ...loading.rank_setup import RankSetup
from ...loading.weights import load_weights
from ...models.common.builder import Norm
from ...models.common.specs import Gate
from ...sampling.state import Logits
from ...step import MAX_SCORED_TOKENS, PageId, Runner
from ..common.batch import Batch, PageTable
from ..common.kv_exchange import KvExchange
from ..common.tensors import to_tensor
from ..common.threaded import ThreadedRunner
from .attention import MOST_KEYS, MOST_SCORES, causal_attention
from .sampler import ReferenceSampler

PAGE_SIZE = 16
GATES: dict[Gate, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def load(
    setup: RankSetup, dtype: torch.dtype | None = None, sampler: ReferenceSampler | None = None
) -> Runner:
    dtype = dtype or _usual_dtype(setup)
    if setup.device_type == "cpu":
        torch.set_num_threads(setup.threads)
    model = ReferenceModel(setup, dtype)
    model.compute, plan = load_weights(setup, model, partial(needs, dtype=dtype))
    name = f"reference ({setup.device_type}, {str(dtype).removeprefix('torch.')})"
    info = plan.measured(setup.free_memory() - plan.work_bytes).info(name)
    model.allocate_pool(info.num_pages)
    return ThreadedRunner(setup.with_device_bytes(info), model, sampler or ReferenceSampler())


def needs(setup: RankSetup, dtype: torch.dtype | None = None) -> MemoryNeeds:
    """Temporaries are counted as float32, and generously."""
    config, layout, slots = setup.config, setup.kv_layout, setup.settings.max_running_requests
    size, heads = (dtype or _usual_dtype(setup)).itemsize, setup.num_heads
    *_, kv_heads, dim = layout.token_shape
    width = max(len(setup.shard.mlp(config.intermediate_size)), (heads + kv_heads) * dim)
    per_token = 16 * width + 24 * config.hidden_size
    attention = 12 * heads * MOST_SCORES + 24 * MOST_KEYS * kv_heads * dim
    logits = 8 * (slots + MAX_SCORED_TOKENS) * config.vocab_size
    places = 8 * slots * setup.max_context
    return MemoryNeeds(
        page_size=PAGE_SIZE,
        token_bytes=layout.token_bytes(size),
        value_bytes=size,
        bytes_per_weight=size,
        work_bytes=attention + logits + places + slots * per_token,
        work_bytes_per_token=per_token,
    )


def _usual_dtype(setup: RankSetup) -> torch.dtype:
    return torch.float32 if setup.device_type == "cpu" else torch.bfloat16


class ReferenceModel:
    compute: Callable[[], Tensor]  # the forward pass, built from the layers below
    _batch: Batch
    _places: list[Tensor]  # for each sequence, where the KV of all its tokens lies in the pool
    _pool: Tensor  # [layers, keys or values, pages * page_size, kv_heads, head_dim]

    def __init__(self, setup: RankSetup, dtype: torch.dtype) -> None:
        self._setup = setup
        self._device = setup.device
        self._dtype = dtype
        self._exchange = KvExchange(setup.config, setup.shard, dtype.itemsize)

    def allocate_pool(self, num_pages: int) -> None:
        layers, parts, *heads = self._setup.kv_layout.token_shape
        shape = (layers, parts, num_pages * PAGE_SIZE, *heads)
        self._pool = torch.empty(shape, dtype=self._dtype, device=self._device)

    def save_pages(self, pages: list[PageId]) -> bytes:
        own = self._pool.unflatten(2, (-1, PAGE_SIZE))[:, :, pages].flatten(2, 3).movedim(2, 0)
        return self._exchange.all_heads(own).contiguous().view(torch.uint8).cpu().numpy().tobytes()

    def load_pages(self, pages: list[PageId], data: bytes) -> None:
        own = torch.tensor(self._exchange.own_heads(data), device=self._device).view(self._dtype)
        paged = own.movedim(0, 2).unflatten(2, (-1, PAGE_SIZE))
        self._pool.unflatten(2, (-1, PAGE_SIZE))[:, :, pages] = paged

    def copy_page(self, source: PageId, destination: PageId) -> None:
        pages = self._pool.unflatten(2, (-1, PAGE_SIZE))
        pages[:, :, destination] = pages[:, :, source]

    def forward(self, batch: Batch, table: PageTable) -> Logits:
        self._batch = batch
        self._places = [
            self._indices(table.locate(slot, np.arange(end, dtype=np.int32)))
            for slot, end in zip(batch.slots, batch.starts + batch.counts, strict=True)
        ]
        return self.compute().float().cpu().numpy()

    def vocabulary(
        self, embedding: Matrix, head: Matrix | None, first_token: int, scale: float
    ) -> tuple[Callable[[], Tensor], Callable[[Tensor], Tensor]]:
        table = self._own(embedding)
        projection = table if head is None else self._own(head)

        def embed() -> Tensor:
            rows = self._indices(self._batch.tokens) - first_token
            clamped = rows.clamp(0, len(table) - 1)
            return table[clamped] * (rows == clamped)[:, None] * scale

        return embed, lambda x: functional.linear(x, projection)

    def norm(self, weight: Weight, eps: float) -> Norm[Tensor]:
        gain = self._exact(weight)

        def add_norm(x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
            total = x if residual is None else x + residual
            return rms_norm(total, gain, eps), total

        return add_norm

    def linear(self, parts: Sequence[Matrix], bias: Weight | None) -> Callable[[Tensor], Tensor]:
        matrix, offset = self._own(*parts), None if bias is None else self._own(bias)
        return lambda x: functional.linear(x, matrix, offset)

    def gated_linear(self, gate: Matrix, up: Matrix, function: Gate) -> Callable[[Tensor], Tensor]:
        gates, ups = self._own(gate), self._own(up)
        return lambda x: GATES[function](x @ gates.T) * (x @ ups.T)

    def experts(self, spec: ExpertsShard) -> Callable[[Tensor], Tensor]:
        router, top_k, normalize = self._own(spec.router), spec.top_k, spec.normalize
        mlps = [
            (self.gated_linear(gate, up, "silu"), self.linear([down], None))
            for gate, up, down in zip(spec.gates, spec.ups, spec.downs, strict=True)
        ]

        def mix(x: Tensor) -> Tensor:
            shares, chosen = (x @ router.T).float().softmax(-1).topk(top_k)  # [tokens, top_k]
            if normalize:
                shares /= shares.sum(-1, keepdim=True)
            total = torch.zeros_like(x, dtype=torch.float32)
            for expert in chosen.unique().tolist():
                rows, choice = torch.where(chosen == expert)
                widen, narrow = mlps[expert]
                total[rows] += narrow(widen(x[rows])) * shares[rows, choice, None]
            return total.to(x.dtype)

        return mix

    def attention(self, spec: AttentionShard) -> Callable[[Tensor], Tensor]:
        layer, eps, dim = spec.layer, spec.eps, spec.cache.head_dim
        scale, window = spec.scale, spec.cache.window
        heads = [spec.num_heads, spec.cache.num_kv_heads, spec.cache.num_kv_heads]
        frequencies = self._exact(spec.frequencies)
        norms = spec.qk_norm and [self._exact(weight) for weight in spec.qk_norm]

        def attend(qkv: Tensor) -> Tensor:
            q, k, v = qkv.unflatten(1, (-1, dim)).split(heads, dim=1)  # [tokens, heads, head_dim]
            if norms:
                q, k = rms_norm(q, norms[0], eps), rms_norm(k, norms[1], eps)
            angles = self._indices(self._batch.positions)[:, None, None] * frequencies
            q, k = rotate(q, angles), rotate(k, angles)
            cache, counts = self._pool[layer], self._batch.counts.tolist()
            new = torch.cat([p[-n:] for p, n in zip(self._places, counts, strict=True)])
            cache[0, new], cache[1, new] = k, v
            sequences = zip(q.split(counts), self._places, strict=True)
            return torch.cat(
                [causal_attention(q, cache, p, scale, window) for q, p in sequences]
            ).flatten(1)

        return attend

    def keep_outputs(self, x: Tensor) -> Tensor:
        return x[self._indices(self._batch.output_rows)]

    def all_reduce(self, x: Tensor) -> Tensor:
        return collectives.all_reduce(x)

    def all_gather(self, logits: Tensor, vocab_size: int) -> Tensor:
        return collectives.all_gather(logits, vocab_size)

    def _own(self, *parts: Matrix) -> Tensor:
        return to_tensor(parts, self._device, self._dtype)

    def _exact(self, weight: Weight) -> Tensor:
        return to_tensor([weight], self._device, torch.float32)

    def _indices(self, values: object) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self._device)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    a, b = x.float().chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)

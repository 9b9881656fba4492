"""A model's layers in plain torch."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ... import collectives
from ...blueprint import Blueprint
from ...models.layers import Attention, Experts, Gate, Matrix, Norm, Weight
from ...sampling.state import Logits
from ...step import PageId, Runner
from ...weights.quantized import stack
from ..batch import Batch, PageTable
from ..kv_exchange import KvExchange
from ..tensors import to_tensor
from ..threaded import ThreadedRunner
from .sampler import ReferenceSampler

PAGE_SIZE = 16
QUERY_BLOCK = 512  # rows that attend at once, which bounds the score matrix
GATES: dict[Gate, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def load(blueprint: Blueprint, dtype: torch.dtype | None = None) -> Runner:
    """Computes in float32 on a CPU and in bfloat16 on a GPU, unless `dtype` says otherwise."""
    on_cpu = blueprint.device.type == "cpu"
    dtype = dtype or (torch.float32 if on_cpu else torch.bfloat16)
    if on_cpu:
        torch.set_num_threads(blueprint.threads)
    model = ReferenceModel(blueprint, dtype)
    name = f"reference ({blueprint.device.type}, {str(dtype).removeprefix('torch.')})"
    info = blueprint.size_pool(name, PAGE_SIZE, dtype.itemsize, blueprint.free_memory())
    model.allocate_pool(info.num_pages)
    return ThreadedRunner(blueprint.with_device_bytes(info), model, ReferenceSampler())


class ReferenceModel:
    _batch: Batch
    _places: list[Tensor]  # for each sequence, where the KV of all its tokens lies in the pool
    _pool: Tensor  # [layers, keys or values, pages * page_size, kv_heads, head_dim]

    def __init__(self, blueprint: Blueprint, dtype: torch.dtype) -> None:
        self._blueprint = blueprint
        self._device = blueprint.device
        self._dtype = dtype
        self._exchange = KvExchange(blueprint.config, blueprint.shard, dtype.itemsize)
        self._forward = blueprint.build(self, dtype.itemsize)

    def allocate_pool(self, num_pages: int) -> None:
        config, kv_heads = self._blueprint.config, len(self._blueprint.shard.kv_heads)
        shape = (config.num_hidden_layers, 2, num_pages * PAGE_SIZE, kv_heads, config.head_dim)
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
        return self._forward().float().cpu().numpy()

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
        gain = self._own(weight)

        def add_norm(x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
            total = x if residual is None else x + residual
            return rms_norm(total, gain, eps), total

        return add_norm

    def linear(self, parts: Sequence[Matrix], bias: Weight | None) -> Callable[[Tensor], Tensor]:
        matrix, offset = self._own(stack(parts)), None if bias is None else self._own(bias)
        return lambda x: functional.linear(x, matrix, offset)

    def gated_linear(self, gate: Matrix, up: Matrix, function: Gate) -> Callable[[Tensor], Tensor]:
        gates, ups = self._own(gate), self._own(up)
        return lambda x: GATES[function](x @ gates.T) * (x @ ups.T)

    def experts(self, spec: Experts) -> Callable[[Tensor], Tensor]:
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

    def attention(self, spec: Attention) -> Callable[[Tensor], Tensor]:
        layer, eps, dim = spec.layer, spec.eps, spec.head_dim
        scale, window = spec.scale, spec.window
        heads = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
        frequencies = to_tensor(spec.frequencies, self._device, torch.float32)
        norms = spec.qk_norm and [self._own(weight) for weight in spec.qk_norm]

        def attend(qkv: Tensor) -> Tensor:
            q, k, v = qkv.unflatten(1, (-1, dim)).split(heads, dim=1)  # [tokens, heads, head_dim]
            if norms:
                q, k = rms_norm(q, norms[0], eps), rms_norm(k, norms[1], eps)
            angles = self._indices(self._batch.positions)[:, None, None] * frequencies
            q, k = rotate(q, angles), rotate(k, angles)
            keys, values = self._pool[layer]
            counts = self._batch.counts.tolist()
            new = torch.cat([p[-n:] for p, n in zip(self._places, counts, strict=True)])
            keys[new], values[new] = k, v
            sequences = zip(q.split(counts), self._places, strict=True)
            return torch.cat(
                [causal_attention(q, keys[p], values[p], scale, window) for q, p in sequences]
            ).flatten(1)

        return attend

    def keep_outputs(self, x: Tensor) -> Tensor:
        return x[self._indices(self._batch.output_rows)]

    def all_reduce(self, x: Tensor) -> Tensor:
        return collectives.all_reduce(x)

    def all_gather(self, logits: Tensor, vocab_size: int) -> Tensor:
        return collectives.all_gather(logits, vocab_size)

    def _own(self, weight: Matrix) -> Tensor:
        return to_tensor(weight, self._device, self._dtype)

    def _indices(self, values: object) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self._device)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    a, b = x.float().chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, window: int | None = None
) -> Tensor:
    """One sequence's attention. The queries stand at the end of the keys."""
    positions = torch.arange(len(k), device=k.device)
    k, v = k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    blocks = zip(q.split(QUERY_BLOCK), positions[-len(q) :].split(QUERY_BLOCK), strict=True)
    outputs = []
    for block, own in blocks:
        distance = own[:, None] - positions
        seen = (distance >= 0) & (distance < (window or len(positions)))
        output = functional.scaled_dot_product_attention(
            block.transpose(0, 1)[None], k, v, seen, scale=scale, enable_gqa=True
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)

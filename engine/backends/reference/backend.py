"""A model's layers in plain torch."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ...loading.formats.matrix import Matrix, Weight
from ...loading.layers import AttentionShard, ExpertsShard
from ...loading.memory import MemoryNeeds
from ...loading.rank_setup import RankSetup
from ...loading.weights import load_weights
from ...models.common.builder import Norm, Op
from ...models.common.specs import Gate
from ...sampling.state import Logits
from ...step import MAX_SCORED_TOKENS, PageId, Runner
from ..common.batch import Batch, PageTable
from ..common.kv_exchange import KvExchange
from ..common.tensors import TorchLayers
from ..common.threaded import ThreadedRunner
from .attention import MOST_KEYS, MOST_SCORES, attention_layer, rms_norm
from .sampler import ReferenceSampler

PAGE_SIZE = 16
GATES: dict[Gate, Op[Tensor]] = {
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


class ReferenceModel(TorchLayers):
    compute: Callable[[], Tensor]  # the forward pass, built from the layers below
    _batch: Batch
    _places: list[Tensor]  # for each sequence, where the KV of all its tokens lies in the pool
    _pool: Tensor  # [layers, keys or values, pages, page_size, kv_heads, head_dim]

    def __init__(self, setup: RankSetup, dtype: torch.dtype) -> None:
        super().__init__(setup.device, dtype)
        self._setup = setup
        self._exchange = KvExchange(setup.config, setup.shard, dtype.itemsize)

    def allocate_pool(self, num_pages: int) -> None:
        layers, parts, *heads = self._setup.kv_layout.token_shape
        shape = (layers, parts, num_pages, PAGE_SIZE, *heads)
        self._pool = torch.empty(shape, dtype=self._dtype, device=self._device)

    def save_pages(self, pages: list[PageId]) -> bytes:
        own = self._pool[:, :, pages].flatten(2, 3).movedim(2, 0)
        return self._exchange.all_heads(own).contiguous().view(torch.uint8).cpu().numpy().tobytes()

    def load_pages(self, pages: list[PageId], data: bytes) -> None:
        own = torch.tensor(self._exchange.own_heads(data), device=self._device).view(self._dtype)
        self._pool[:, :, pages] = own.movedim(0, 2).unflatten(2, (-1, PAGE_SIZE))

    def copy_page(self, source: PageId, destination: PageId) -> None:
        self._pool[:, :, destination] = self._pool[:, :, source]

    def forward(self, batch: Batch, table: PageTable) -> Logits:
        self._batch = batch
        self._places = [self._indices(places) for places in table.contexts(batch)]
        return self.compute().float().cpu().numpy()

    def embedding_and_head(
        self, embedding: Matrix, head: Matrix | None, first_token: int, scale: float
    ) -> tuple[Callable[[], Tensor], Op[Tensor]]:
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

    def linear(self, parts: Sequence[Matrix], bias: Weight | None) -> Op[Tensor]:
        matrix, offset = self._own(*parts), None if bias is None else self._own(bias)
        return lambda x: functional.linear(x, matrix, offset)

    def gated_linear(self, gate: Matrix, up: Matrix, function: Gate) -> Op[Tensor]:
        gates, ups = self._own(gate), self._own(up)
        return lambda x: GATES[function](x @ gates.T) * (x @ ups.T)

    def experts(self, spec: ExpertsShard) -> Op[Tensor]:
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

    def attention(self, spec: AttentionShard) -> Op[Tensor]:
        layer, attend = spec.layer, attention_layer(spec, self._exact)
        return lambda qkv: attend(qkv, self._batch, self._places, self._pool[layer].flatten(1, 2))

    def select_logit_rows(self, x: Tensor) -> Tensor:
        return x[self._indices(self._batch.output_rows)]

    def _indices(self, values: object) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self._device)

"""A model's layers on the GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import flashinfer
import torch
from torch import Tensor
from torch.nn import functional

from ...loading.formats.matrix import Matrix, Weight
from ...loading.layers import AttentionShard, ExpertsShard
from ...models.common.builder import Mix, Norm, Op
from ...models.common.specs import Gate
from ..common.tensors import TorchLayers
from .attention.paged import Attend
from .kernels.experts import mix
from .kernels.matvec import matvec
from .kernels.rotary import Rotary, rotate_and_store

MATVEC_MIN_WEIGHTS = 2**20


@dataclass(frozen=True, slots=True)
class StepTensors:
    """What the layers need to know of the step. The tensors are on the device."""

    tokens: Tensor
    positions: Tensor
    places: Tensor
    output_rows: Tensor | None  # None: all of them
    pool: Tensor  # [layers, keys or values, pages, kv_heads, page_size, head_dim]
    attend: Attend


class CudaLayers(TorchLayers):
    step: StepTensors  # set for the length of a forward pass

    def __init__(
        self, device: torch.device, dtype: torch.dtype, max_outputs: int, *, sharded: bool = False
    ) -> None:
        super().__init__(device, dtype)
        self._max_outputs, self._sharded = max_outputs, sharded
        self._logits: dict[int, Tensor] = {}

    def embedding_and_head(
        self, embedding: Matrix, head: Matrix | None, first_token: int, scale: float
    ) -> tuple[Callable[[], Tensor], Op[Tensor]]:
        table = self._own(embedding)
        projection = table if head is None else self._own(head)

        def look_up() -> Tensor:
            if not self._sharded:
                return functional.embedding(self.step.tokens, table)
            rows = self.step.tokens - first_token
            clamped = rows.clamp(0, len(table) - 1)
            return functional.embedding(clamped, table) * (rows == clamped)[:, None]

        def unembed(x: Tensor) -> Tensor:
            out = self._logits_buffer(len(x), len(projection))
            if _is_matvec(x, projection):
                return matvec(x, projection, out)
            return torch.mm(x, projection.T, out=out)

        return look_up if scale == 1 else lambda: look_up() * scale, unembed

    def norm(self, weight: Weight, eps: float) -> Norm[Tensor]:
        # FlashInfer takes gains in the activations' type, or as offsets from 1. Gemma stores such
        # offsets, which would be rounded if 1 were added first.
        gains = self._exact(weight)
        is_offset = self._rounding(gains - 1) < self._rounding(gains)
        gain, kind = (gains - is_offset * 1.0).to(self._dtype), "gemma_" * is_offset
        norm, fused = (getattr(flashinfer, kind + n) for n in ("rmsnorm", "fused_add_rmsnorm"))

        def add_norm(x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
            if residual is None:
                return norm(x, gain, eps), x
            fused(x, residual, gain, eps)
            return x, residual

        return add_norm

    def linear(self, parts: Sequence[Matrix], bias: Weight | None) -> Op[Tensor]:
        matrix, offset = self._own(*parts), None if bias is None else self._own(bias)

        def project(x: Tensor) -> Tensor:
            if offset is None and _is_matvec(x, matrix):
                return matvec(x, matrix, x.new_empty(1, len(matrix)))
            return functional.linear(x, matrix, offset)

        return project

    def gated_linear(self, gate: Matrix, up: Matrix, function: Gate) -> Op[Tensor]:
        weight = self._own(gate, up)
        activate = getattr(flashinfer, f"{function}_and_mul")

        def project(x: Tensor) -> Tensor:
            if _is_matvec(x, weight):
                return matvec(x, weight, x.new_empty(1, len(weight) // 2), function)
            activated: Tensor = activate(functional.linear(x, weight))
            return activated

        return project

    def experts(self, shard: ExpertsShard) -> Mix[Tensor]:
        halves = [half for pair in zip(shard.gates, shard.ups, strict=True) for half in pair]
        spec = shard.spec  # `shard` would keep the checkpoint mapped
        gate_up = self._own(*halves).unflatten(0, (spec.count, -1))
        down = self._own(*shard.downs).unflatten(0, (spec.count, -1))
        return lambda x, logits: mix(x, logits, gate_up, down, spec.top_k, normalize=spec.normalize)

    def attention(self, spec: AttentionShard) -> Op[Tensor]:
        layer, heads = spec.cache_index, spec.num_heads
        dim, window = spec.cache.head_dim, spec.cache.window
        norms = spec.qk_norm and (self._exact(spec.qk_norm[0]), self._exact(spec.qk_norm[1]))
        frequencies = self._exact(spec.frequencies)
        # FlashInfer scales scores by head_dim ** -0.5; the queries carry what differs from that.
        rotary = Rotary(frequencies, norms, spec.eps, spec.scale / dim**-0.5)

        def attend(qkv: Tensor) -> Tensor:
            step = self.step
            cache = step.pool[layer]
            rotate_and_store(qkv, step.positions, step.places, cache, rotary)
            q = qkv.view(len(qkv), -1, dim)[:, :heads]
            return step.attend(q, cache, window).flatten(1)

        return attend

    def select_logit_rows(self, x: Tensor) -> Tensor:
        rows = self.step.output_rows
        return x if rows is None else x.index_select(0, rows)

    def all_gather(self, logits: Tensor, vocab_size: int) -> Tensor:
        gathered = super().all_gather(logits, vocab_size)
        return self._logits_buffer(len(logits), vocab_size).copy_(gathered)

    def _rounding(self, values: Tensor) -> float:
        return float((values - values.to(self._dtype)).norm())

    def _logits_buffer(self, rows: int, width: int) -> Tensor:
        """All graphs write their logits to one place; each would otherwise keep its own."""
        if width not in self._logits:
            shape = (self._max_outputs, width)
            self._logits[width] = torch.empty(shape, dtype=self._dtype, device=self._device)
        return self._logits[width][:rows]


def _is_matvec(x: Tensor, weight: Tensor) -> bool:
    return len(x) == 1 and weight.numel() >= MATVEC_MIN_WEIGHTS

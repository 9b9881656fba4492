"""Turns a checkpoint's named tensors into a back end's layers, cut to this rank's shard."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic

import numpy as np

from ..models.common.builder import CausalLM, Norm, Op, X
from ..models.common.config import ModelConfig
from ..models.common.specs import AttentionSpec, Channels, ExpertsSpec, MlpSpec, NormSpec
from .checkpoints.checkpoint import Checkpoint
from .checkpoints.tying import vocabulary_names
from .checkpoints.unread import refuse_unread
from .formats.matrix import Matrix, Weight
from .layers import AttentionShard, ExpertsShard, Layers
from .rank_setup import ReportProgress
from .shard import WHOLE, Shard


def build_model(
    config: ModelConfig,
    checkpoint: Checkpoint,
    backend: Layers[X],
    shard: Shard = WHOLE,
    report: ReportProgress = lambda *_: None,
) -> CausalLM[X]:
    builder = ShardBuilder(config, checkpoint, backend, shard, report)
    model = config.model(builder)
    refuse_unread(checkpoint, builder.read, config.model_type)
    return model


@dataclass(frozen=True)
class ShardBuilder(Generic[X]):
    """Implements `models.common.builder.Builder`, which says what each method computes.

    No layer may hold on to the builder, or the checkpoint would stay mapped.
    """

    config: ModelConfig  # only for the sizes of the hidden state and the vocabulary, and for tying
    checkpoint: Checkpoint
    backend: Layers[X]
    shard: Shard
    report: ReportProgress
    prefix: str = ""
    read: set[str] = field(default_factory=set)  # the names of the tensors taken so far

    def at(self, module: str) -> "ShardBuilder[X]":
        return replace(self, prefix=f"{self.prefix}{module}.")

    def has(self, tensor: str) -> bool:
        return self.prefix + tensor in self.checkpoint

    def progress(self, num_layers: int) -> Iterator[int]:
        for layer in range(num_layers):
            yield layer
            self.report("loading weights", layer + 1, num_layers)

    def embedding_and_head(
        self, embedding: str, head: str, scale: float = 1.0
    ) -> tuple[Callable[[], X], Op[X]]:
        backend, size = self.backend, self.config.vocab_size
        part = self.shard.vocabulary(size)
        names = (f"{self.prefix}{name}.weight" for name in (embedding, head))
        table, *untied = (
            self._matrix(name, size, self.config.hidden_size)[part.start : part.stop]
            for name in vocabulary_names(self.config, self.checkpoint, *names)
        )
        embed, unembed = backend.embedding_and_head(
            table, untied[0] if untied else None, part.start, scale
        )
        if self.shard == WHOLE:
            return embed, unembed
        return lambda: backend.all_reduce(embed()), lambda x: backend.all_gather(unembed(x), size)

    def norm(self, name: str, spec: NormSpec) -> Norm[X]:
        return self.backend.norm(self._gains(name, self.config.hidden_size, spec), spec.eps)

    def linear_to(self, outputs: Mapping[str, Channels], *, bias: bool = False) -> Op[X]:
        weights, biases = [], []
        for name, channels in outputs.items():
            weights.append(self._rows(name, channels))
            if bias:
                width, part = self._split(channels)
                biases.append(self._tensor(f"{name}.bias", width)[part])
        return self.backend.linear(weights, np.hstack(biases) if bias else None)

    def linear_from(self, name: str, inputs: Channels, *, bias: bool = False) -> Op[X]:
        offset = self._tensor(f"{name}.bias", self.config.hidden_size) if bias else None
        own_offset = None if self.shard.rank else offset  # one rank adds it to the sum
        return self._summed(self.backend.linear([self._columns(name, inputs)], own_offset))

    def gated_linear(self, gate: str, up: str, spec: MlpSpec) -> Op[X]:
        return self.backend.gated_linear(self._rows(gate, spec), self._rows(up, spec), spec.gate)

    def attention(self, spec: AttentionSpec, q_norm: str, k_norm: str) -> Op[X]:
        dim, norm = spec.cache.head_dim, spec.qk_norm
        gains = (self._gains(q_norm, dim, norm), self._gains(k_norm, dim, norm)) if norm else None
        own = AttentionShard(
            layer=spec.layer,
            num_heads=len(self.shard.heads(spec)),
            cache=self.shard.cache(spec),
            frequencies=spec.rope.frequencies(dim),
            qk_norm=gains,
            eps=norm.eps if norm else 0.0,
            scale=spec.scale * spec.rope.magnitude**2,  # once for queries, once for keys
        )
        return self.backend.attention(own)

    def experts(self, spec: ExpertsSpec, router: str, gate: str, up: str, down: str) -> Op[X]:
        gates = [self._rows(gate.format(n), spec) for n in range(spec.count)]
        ups = [self._rows(up.format(n), spec) for n in range(spec.count)]
        downs = [self._columns(down.format(n), spec) for n in range(spec.count)]
        return self._mixture(spec, router, gates, ups, downs)

    def stacked_experts(self, spec: ExpertsSpec, router: str, gate_up: str, down: str) -> Op[X]:
        hidden, (width, part) = self.config.hidden_size, self._split(spec)
        both = self._tensor(gate_up, spec.count, 2 * width, hidden)
        gates, ups = both[:, :width][:, part], both[:, width:][:, part]
        downs = self._tensor(down, spec.count, hidden, width)[:, :, part]
        return self._mixture(spec, router, list(gates), list(ups), list(downs))

    def select_logit_rows(self) -> Op[X]:
        return self.backend.select_logit_rows

    def _mixture(self, spec: ExpertsSpec, router: str, *matrices: Sequence[Matrix]) -> Op[X]:
        gates, ups, downs = matrices
        weight = self._tensor(f"{router}.weight", spec.count, self.config.hidden_size)
        own = ExpertsShard(weight, gates, ups, downs, spec.top_k, spec.normalize)
        return self._summed(self.backend.experts(own))

    def _tensor(self, name: str, *shape: int) -> Weight:
        self.read.add(self.prefix + name)
        return self.checkpoint.tensor(self.prefix + name, *shape)

    def _matrix(self, whole_name: str, rows: int, depth: int) -> Matrix:
        self.read.add(whole_name)
        return self.checkpoint.matrix(whole_name, rows, depth)

    def _gains(self, name: str, width: int, spec: NormSpec) -> Weight:
        stored = self._tensor(f"{name}.weight", width)
        return stored.astype(np.float32) + spec.offset if spec.offset else stored

    def _split(self, channels: Channels) -> tuple[int, slice]:
        """Their number, and this rank's part of them."""
        part = self.shard.channels(channels)
        return len(WHOLE.channels(channels)), slice(part.start, part.stop)

    def _rows(self, name: str, channels: Channels) -> Matrix:
        width, part = self._split(channels)
        return self._matrix(f"{self.prefix}{name}.weight", width, self.config.hidden_size)[part]

    def _columns(self, name: str, channels: Channels) -> Matrix:
        width, part = self._split(channels)
        return self._matrix(f"{self.prefix}{name}.weight", self.config.hidden_size, width)[:, part]

    def _summed(self, layer: Op[X]) -> Op[X]:
        """For a layer to whose output each rank contributes its own part of the channels."""
        backend = self.backend
        return layer if self.shard == WHOLE else lambda x: backend.all_reduce(layer(x))

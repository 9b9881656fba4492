"""Turns a checkpoint's named weights into a back end's layers, cut to this rank's shard."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic

import numpy as np

from ..models.common.config import Mixture, ModelConfig
from .checkpoints.checkpoint import Checkpoint
from .checkpoints.tying import vocabulary_names
from .checkpoints.unread import refuse_unread
from .layers import Attention, Experts, Layers, Matrix, Norm, Weight, X
from .shard import Shard

ReportProgress = Callable[[str, int, int], None]  # (phase, done, total)
MlpWeights = tuple[Matrix, Matrix, Matrix]  # gate, up, down


@dataclass(frozen=True)
class Builder(Generic[X]):
    config: ModelConfig
    checkpoint: Checkpoint
    backend: Layers[X]
    shard: Shard
    report: ReportProgress
    norm_offset: float = 0.0  # added to the stored weights of every norm
    read: set[str] = field(default_factory=set)  # the names of the tensors taken so far

    def layers(self) -> Iterator[int]:
        count = self.config.num_hidden_layers
        for layer in range(count):
            yield layer
            self.report("loading weights", layer + 1, count)

    def finish(self) -> None:
        refuse_unread(self.checkpoint, self.read, self.config.model_type)

    def vocabulary(self, scale: float = 1.0) -> tuple[Callable[[], X], Callable[[X], X]]:
        config, part = self.config, self.shard.vocabulary
        embedding, head = vocabulary_names(config, self.checkpoint)
        embed, unembed = self.backend.vocabulary(
            self._rows(embedding, config.vocab_size, part),
            self._rows(head, config.vocab_size, part) if head else None,
            part.start,
            scale,
        )
        if not self._sharded:
            return embed, unembed
        backend = self.backend
        return (
            lambda: backend.all_reduce(embed()),
            lambda x: backend.all_gather(unembed(x), config.vocab_size),
        )

    def norm(self, name: str) -> Norm[X]:
        return self.backend.norm(
            self._gains(name, self.config.hidden_size), self.config.rms_norm_eps
        )

    def qkv(self, name: str, *, bias: bool = False) -> Callable[[X], X]:
        config, shard = self.config, self.shard
        weights, biases = [], []
        for letter, count, heads in (
            ("q", config.num_attention_heads, shard.heads),
            ("k", config.num_key_value_heads, shard.kv_heads),
            ("v", config.num_key_value_heads, shard.kv_heads),
        ):
            width, part = count * config.head_dim, self._channels(heads)
            weights.append(self._rows(f"{name}.{letter}_proj.weight", width, part))
            if bias or config.attention_bias:
                whole = self._tensor(f"{name}.{letter}_proj.bias", width)
                biases.append(whole[part.start : part.stop])
        return self.backend.linear(weights, np.hstack(biases) if biases else None)

    def attention(self, name: str, layer: int, *, qk_norm: bool) -> Callable[[X], X]:
        config, dim = self.config, self.config.head_dim
        norms = None
        if qk_norm:
            norms = self._gains(f"{name}.q_norm", dim), self._gains(f"{name}.k_norm", dim)
        spec = Attention(
            layer=layer,
            num_heads=len(self.shard.heads),
            num_kv_heads=len(self.shard.kv_heads),
            head_dim=dim,
            frequencies=config.rope_of(layer).frequencies(dim),
            qk_norm=norms,
            eps=config.rms_norm_eps,
            scale=config.score_scale(layer),
            window=config.window(layer),
        )
        return self.backend.attention(spec)

    def attention_out(self, name: str) -> Callable[[X], X]:
        config = self.config
        bias = self._tensor(f"{name}.bias", config.hidden_size) if config.attention_bias else None
        if self.shard.heads.start:  # one rank adds it to the sum
            bias = None
        width = config.num_attention_heads * config.head_dim
        weight = self._columns(f"{name}.weight", width, self._channels(self.shard.heads))
        return self._summed(self.backend.linear([weight], bias))

    def mlp(self, name: str) -> Callable[[X], X]:
        gate, up, down = self._mlp_weights(name, self.config.intermediate_size, self.shard.mlp)
        widen = self.backend.gated_linear(gate, up, self.config.gate)
        narrow = self.backend.linear([down], None)
        return self._summed(lambda x: narrow(widen(x)))

    def experts(self, name: str, mixture: Mixture) -> Callable[[X], X]:
        gates, ups, downs = zip(*self._expert_weights(f"{name}.experts", mixture), strict=True)
        hidden = self.config.hidden_size
        router = self._tensor(f"{name}.gate.weight", mixture.count, hidden)
        spec = Experts(router, gates, ups, downs, mixture.top_k, mixture.normalize)
        return self._summed(self.backend.experts(spec))

    @property
    def keep_outputs(self) -> Callable[[X], X]:
        return self.backend.keep_outputs

    @property
    def _sharded(self) -> bool:
        return len(self.shard.heads) < self.config.num_attention_heads

    def _tensor(self, name: str, *shape: int) -> Weight:
        self.read.add(name)
        return self.checkpoint.tensor(name, *shape)

    def _matrix(self, name: str, rows: int, depth: int) -> Matrix:
        self.read.add(name)
        return self.checkpoint.matrix(name, rows, depth)

    def _gains(self, name: str, width: int) -> Weight:
        stored = self._tensor(f"{name}.weight", width)
        return stored.astype(np.float32) + self.norm_offset if self.norm_offset else stored

    def _channels(self, heads: range) -> range:
        return range(heads.start * self.config.head_dim, heads.stop * self.config.head_dim)

    def _rows(self, name: str, count: int, part: range) -> Matrix:
        return self._matrix(name, count, self.config.hidden_size)[part.start : part.stop]

    def _columns(self, name: str, count: int, part: range) -> Matrix:
        return self._matrix(name, self.config.hidden_size, count)[:, part.start : part.stop]

    def _mlp_weights(self, name: str, width: int, part: range) -> MlpWeights:
        return (
            self._rows(f"{name}.gate_proj.weight", width, part),
            self._rows(f"{name}.up_proj.weight", width, part),
            self._columns(f"{name}.down_proj.weight", width, part),
        )

    def _expert_weights(self, name: str, mixture: Mixture) -> list[MlpWeights]:
        checkpoint, hidden = self.checkpoint, self.config.hidden_size
        count, width, part = mixture.count, mixture.width, self.shard.expert
        if f"{name}.0.up_proj.weight" in checkpoint or f"{name}.gate_up_proj" not in checkpoint:
            return [self._mlp_weights(f"{name}.{expert}", width, part) for expert in range(count)]
        # As transformers 5 holds them in memory: all experts in two tensors, gates above ups.
        fused = self._tensor(f"{name}.gate_up_proj", count, 2 * width, hidden)
        downs = self._tensor(f"{name}.down_proj", count, hidden, width)
        own = slice(part.start, part.stop)
        gates, ups = fused[:, :width], fused[:, width:]
        return list(zip(gates[:, own], ups[:, own], downs[:, :, own], strict=True))

    def _summed(self, layer: Callable[[X], X]) -> Callable[[X], X]:
        """For a layer to whose output each rank contributes its own part of the width."""
        backend = self.backend  # a layer that held `self` would keep the checkpoint mapped
        return (lambda x: backend.all_reduce(layer(x))) if self._sharded else layer

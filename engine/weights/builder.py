"""Turns a checkpoint's named weights into a back end's layers, cut to this rank's shard."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic

import numpy as np

from ..models.config import ModelConfig
from ..models.layers import Attention, Layers, Matrix, Norm, Weight, X
from .checkpoint import Checkpoint
from .shard import Shard

Report = Callable[[str, int, int], None]  # (phase, done, total)


@dataclass(frozen=True)
class Builder(Generic[X]):
    config: ModelConfig
    checkpoint: Checkpoint
    backend: Layers[X]
    shard: Shard
    report: Report

    def layers(self) -> Iterator[int]:
        count = self.config.num_hidden_layers
        for layer in range(count):
            yield layer
            self.report("loading weights", layer + 1, count)

    def vocabulary(self, embedding: str, head: str) -> tuple[Callable[[], X], Callable[[X], X]]:
        config, part = self.config, self.shard.vocabulary
        embed, unembed = self.backend.vocabulary(
            self._rows(embedding, config.vocab_size, part),
            None if config.tie_word_embeddings else self._rows(head, config.vocab_size, part),
            part.start,
            1.0,
        )
        if not self._sharded:
            return embed, unembed
        backend = self.backend
        return (
            lambda: backend.all_reduce(embed()),
            lambda x: backend.all_gather(unembed(x), config.vocab_size),
        )

    def norm(self, name: str) -> Norm[X]:
        weight = self.checkpoint.tensor(f"{name}.weight", self.config.hidden_size)
        return self.backend.norm(weight, self.config.rms_norm_eps)

    def qkv(self, name: str) -> Callable[[X], X]:
        config, shard = self.config, self.shard
        weights, biases = [], []
        for letter, count, heads in (
            ("q", config.num_attention_heads, shard.heads),
            ("k", config.num_key_value_heads, shard.kv_heads),
            ("v", config.num_key_value_heads, shard.kv_heads),
        ):
            width, part = count * config.head_dim, self._channels(heads)
            weights.append(self._rows(f"{name}.{letter}_proj", width, part))
            if config.attention_bias:
                bias = self.checkpoint.tensor(f"{name}.{letter}_proj.bias", width)
                biases.append(bias[part.start : part.stop])
        return self.backend.linear(weights, np.hstack(biases) if biases else None)

    def attention(self, name: str, layer: int, *, qk_norm: bool) -> Callable[[X], X]:
        config, dim = self.config, self.config.head_dim
        norms = None
        if qk_norm:
            read = self.checkpoint.tensor
            norms = read(f"{name}.q_norm.weight", dim), read(f"{name}.k_norm.weight", dim)
        spec = Attention(
            layer=layer,
            num_heads=len(self.shard.heads),
            num_kv_heads=len(self.shard.kv_heads),
            head_dim=dim,
            frequencies=config.rope.frequencies(dim),
            qk_norm=norms,
            eps=config.rms_norm_eps,
            scale=dim**-0.5,
            window=None,
        )
        return self.backend.attention(spec)

    def attention_out(self, name: str) -> Callable[[X], X]:
        config, bias = self.config, None
        if config.attention_bias and self.shard.heads.start == 0:  # one rank adds it to the sum
            bias = self.checkpoint.tensor(f"{name}.bias", config.hidden_size)
        width = config.num_attention_heads * config.head_dim
        return self._summed(name, width, self._channels(self.shard.heads), bias)

    def gate_up(self, name: str) -> Callable[[X], X]:
        width, part = self.config.intermediate_size, self.shard.mlp
        return self.backend.gated_linear(
            self._rows(f"{name}.gate_proj", width, part),
            self._rows(f"{name}.up_proj", width, part),
            "silu",
        )

    def down(self, name: str) -> Callable[[X], X]:
        return self._summed(name, self.config.intermediate_size, self.shard.mlp, None)

    @property
    def keep_outputs(self) -> Callable[[X], X]:
        return self.backend.keep_outputs

    @property
    def _sharded(self) -> bool:
        return len(self.shard.heads) < self.config.num_attention_heads

    def _channels(self, heads: range) -> range:
        return range(heads.start * self.config.head_dim, heads.stop * self.config.head_dim)

    def _rows(self, name: str, count: int, part: range) -> Matrix:
        weight = self.checkpoint.matrix(f"{name}.weight", count, self.config.hidden_size)
        return weight[part.start : part.stop]

    def _summed(self, name: str, width: int, part: range, bias: Weight | None) -> Callable[[X], X]:
        """A projection back to the hidden size, to which each rank contributes its own inputs."""
        weight = self.checkpoint.matrix(f"{name}.weight", self.config.hidden_size, width)
        backend = self.backend  # a layer that held `self` would keep the checkpoint mapped
        linear = backend.linear([weight[:, part.start : part.stop]], bias)
        return (lambda x: backend.all_reduce(linear(x))) if self._sharded else linear

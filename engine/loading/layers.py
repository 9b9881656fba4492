"""The kernels that a back end provides, from which `builder` makes a model's layers.

Weights arrive already cut to this rank's shard, in the checkpoint's dtype, and may be views of a
mapped file: a back end keeps its own copy. `X` is its type for activations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..cache.spec import CacheSpec
from ..models.common.builder import UNSTEERED, Arithmetic, Mix, Norm, Op, Steering, X
from ..models.common.specs import (
    ConvolutionSpec,
    DeltaSpec,
    ExpertsSpec,
    Gate,
    IndexerSpec,
    NgramHash,
    QueryGrowth,
)
from .formats.matrix import Matrix, Weight
from .row_table import RowTable


@dataclass(frozen=True, slots=True)
class AttentionShard:
    """One layer's attention, on this rank's heads."""

    cache_index: int  # in `KvLayout.layers`
    num_heads: int
    cache: CacheSpec
    frequencies: Weight  # float32, for the pairs among a head's first channels; perhaps none
    qk_norm: tuple[Weight, Weight] | None  # RMS norm weights [head_dim], applied before rotating
    eps: float
    scale: float  # of the scores
    rotary_gain: float = 1.0  # of the channels that turn
    v_norm: bool = False
    stores: bool = True  # if not, it takes only q, and an earlier layer has filled the cache
    outputs_only: bool = False  # only the results of rows with logits are read
    score_cap: float = 0.0
    sinks: Weight | None = None  # float32 [heads]
    query_growth: QueryGrowth | None = None


@dataclass(frozen=True, slots=True)
class IndexerShard:
    """One layer's indexer, which is the same on every rank."""

    cache_index: int  # in `KvLayout.layers`
    spec: IndexerSpec
    frequencies: Weight  # float32, for the pairs among a head's first channels
    rotary_gain: float  # of the channels that turn
    qk_norm: tuple[Weight, Weight]  # RMS norm weights [head_dim]


@dataclass(frozen=True, slots=True)
class ConvolutionShard:
    state_index: int  # in `KvLayout.states`
    spec: ConvolutionSpec
    weights: Weight  # float32 [width, taps]; the last tap is the token's own


@dataclass(frozen=True, slots=True)
class NgramShard:
    state_index: int  # in `KvLayout.states`
    hash: NgramHash
    table: RowTable  # which stays on the host, and which a back end keeps as it is


@dataclass(frozen=True, slots=True)
class DeltaShard:
    """One layer's gated delta net, on this rank's heads. The weights are float32."""

    state_index: int  # in `KvLayout.states`
    spec: DeltaSpec  # with this rank's number of heads
    convolution: Weight  # [q | k | v, taps]; the last tap is the token's own
    rates: Weight  # [value heads]
    step_bias: Weight  # [value heads]
    gains: Weight  # [value_dim]


class ExpertBiases(NamedTuple):
    """Each is [experts, outputs]. On all ranks but the first, `down` is zero."""

    gate: Weight
    up: Weight
    down: Weight


@dataclass(frozen=True, slots=True)
class ExpertsShard:
    """A mixture of gated MLPs, each cut to this rank's part of its width."""

    spec: ExpertsSpec
    gates: Sequence[Matrix]
    ups: Sequence[Matrix]
    downs: Sequence[Matrix]
    biases: ExpertBiases | None = None
    steering: Steering = UNSTEERED
    on_host: bool = False  # they stay in host memory; only for a back end that `offloads`


class Layers(Arithmetic[X], Protocol[X]):
    def embedding_and_head(
        self, embedding: Matrix, head: Matrix | None, first_token: int, scale: float
    ) -> tuple[Callable[[], X], Op[X]]:
        """Returns (embed the step's tokens, project to logits). No `head` means that it is tied.

        Row 0 of both matrices is `first_token`. A token outside them embeds to zeros.
        Embeddings are multiplied by `scale`; logits are not.
        """
        ...

    def norm(self, weight: Weight, eps: float) -> Norm[X]: ...

    def group_norm(self, gains: Weight, size: int, eps: float) -> Op[X]: ...

    def router(self, weight: Weight, bias: Weight | None) -> Op[X]:
        """A linear layer that is never quantised, which would change the choice of experts."""
        ...

    def linear(self, parts: Sequence[Matrix], bias: Weight | None) -> Op[X]:
        """x @ weight.T + bias, where the weight is `parts` one above the other."""
        ...

    def gated_linear(self, gate: Matrix, up: Matrix, function: Gate) -> Op[X]:
        """function(x @ gate.T) * (x @ up.T)."""
        ...

    def experts(self, shard: ExpertsShard) -> Mix[X]:
        """The weighted sum of the outputs of each token's chosen experts."""
        ...

    def gated_delta(self, shard: DeltaShard) -> Op[X]:
        """Takes rows of [q | k | v | z | b | a], and carries each sequence's state forward."""
        ...

    def attention(self, spec: AttentionShard) -> Op[X]:
        """Takes rows of [q | k | v]: rotates q and k, stores k and v, and attends causally."""
        ...

    def indexed_attention(self, spec: AttentionShard, indexer: IndexerShard) -> Callable[[X, X], X]:
        """Like `attention`, and also takes rows of the indexer's [q | k]."""
        ...

    def convolution(self, shard: ConvolutionShard) -> Op[X]:
        """Carries each sequence's state forward."""
        ...

    def ngram_embedding(self, shard: NgramShard) -> Callable[[], X]:
        """Embeds the step's tokens, and carries each sequence's state forward."""
        ...

    def select_logit_rows(self, x: X) -> X:
        """Only the rows that need logits, in the order of `Batch.output_rows`."""
        ...

    def spread_logit_rows(self, x: X) -> X:
        """Puts those rows back in their places, with zeros in the step's other rows."""
        ...

    def all_reduce(self, x: X) -> X:
        """The sum over the ranks. Not called when there is one rank."""
        ...

    def all_gather(self, logits: X, vocab_size: int) -> X:
        """The ranks' logits side by side. Not called when there is one rank."""
        ...

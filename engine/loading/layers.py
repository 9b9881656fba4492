"""The kernels that a back end provides, from which `builder` makes a model's layers.

Weights arrive already cut to this rank's shard, in the checkpoint's dtype, and may be views of a
mapped file: a back end keeps its own copy. `X` is its type for activations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..cache.spec import CacheSpec
from ..models.common.builder import Norm, Op, X
from ..models.common.specs import Gate
from .formats.matrix import Matrix, Weight


@dataclass(frozen=True, slots=True)
class AttentionShard:
    """One layer's attention, on this rank's heads."""

    layer: int
    num_heads: int
    cache: CacheSpec
    frequencies: Weight  # of the rotary embedding, float32 [head_dim / 2]
    qk_norm: tuple[Weight, Weight] | None  # RMS norm weights [head_dim], applied before rotating
    eps: float
    scale: float  # of the scores


@dataclass(frozen=True, slots=True)
class ExpertsShard:
    """A mixture of gated MLPs, each cut to this rank's part of its width."""

    router: Weight  # [experts, hidden]; the softmax of its logits weighs the experts
    gates: Sequence[Matrix]
    ups: Sequence[Matrix]
    downs: Sequence[Matrix]
    top_k: int  # experts for each token
    normalize: bool  # whether the chosen experts' weights are scaled to add up to 1


class Layers(Protocol[X]):
    def embedding_and_head(
        self, embedding: Matrix, head: Matrix | None, first_token: int, scale: float
    ) -> tuple[Callable[[], X], Op[X]]:
        """Returns (embed the step's tokens, project to logits). No `head` means that it is tied.

        Row 0 of both matrices is `first_token`. A token outside them embeds to zeros.
        Embeddings are multiplied by `scale`; logits are not.
        """
        ...

    def norm(self, weight: Weight, eps: float) -> Norm[X]: ...

    def linear(self, parts: Sequence[Matrix], bias: Weight | None) -> Op[X]:
        """x @ weight.T + bias, where the weight is `parts` one above the other."""
        ...

    def gated_linear(self, gate: Matrix, up: Matrix, function: Gate) -> Op[X]:
        """function(x @ gate.T) * (x @ up.T)."""
        ...

    def experts(self, spec: ExpertsShard) -> Op[X]:
        """The weighted sum of down(silu(gate(x)) * up(x)) over each token's chosen experts."""
        ...

    def attention(self, spec: AttentionShard) -> Op[X]:
        """Takes rows of [q | k | v]: rotates q and k, stores k and v, and attends causally."""
        ...

    def select_logit_rows(self, x: X) -> X:
        """Only the rows that need logits, in the order of `Batch.output_rows`."""
        ...

    def all_reduce(self, x: X) -> X:
        """The sum over the ranks. Not called when there is one rank."""
        ...

    def all_gather(self, logits: X, vocab_size: int) -> X:
        """The ranks' logits side by side. Not called when there is one rank."""
        ...

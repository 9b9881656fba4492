"""The operations that a back end provides for models to be built from.

`X` is the back end's own type for activations, [rows, width], with a row for each token of the
step. An operation may overwrite its inputs. Weights arrive already cut to this rank's shard, in the
checkpoint's dtype, and may be views of a mapped file: a back end keeps its own copy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

X = TypeVar("X")
Weight = NDArray[Any]  # not a tensor: the cpu back end starts seconds sooner without torch


class Norm(Protocol[X]):
    def __call__(self, x: X, residual: X | None, /) -> tuple[X, X]:
        """Add `x` to the residual stream. Returns (RMS norm of the sum, the sum)."""
        ...


@dataclass(frozen=True, slots=True)
class Attention:
    """One layer's attention, on this rank's heads."""

    layer: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    frequencies: Weight  # of the rotary embedding, float32 [head_dim / 2]
    qk_norm: tuple[Weight, Weight] | None  # RMS norm weights [head_dim], applied before rotating
    eps: float


class Layers(Protocol[X]):
    def vocabulary(
        self, embedding: Weight, head: Weight | None, first_token: int
    ) -> tuple[Callable[[], X], Callable[[X], X]]:
        """Returns (embed the step's tokens, project to logits). No `head` means that it is tied.

        Row 0 of both matrices is `first_token`. A token outside them embeds to zeros.
        """
        ...

    def norm(self, weight: Weight, eps: float) -> Norm[X]: ...

    def linear(self, weight: Weight, bias: Weight | None) -> Callable[[X], X]:
        """x @ weight.T + bias."""
        ...

    def gated_linear(self, gate: Weight, up: Weight) -> Callable[[X], X]:
        """silu(x @ gate.T) * (x @ up.T)."""
        ...

    def attention(self, spec: Attention) -> Callable[[X], X]:
        """Takes rows of [q | k | v]: rotates q and k, stores k and v, and attends causally."""
        ...

    def keep_outputs(self, x: X) -> X:
        """Only the rows that need logits, in the order of `Batch.output_rows`."""
        ...

    def all_reduce(self, x: X) -> X:
        """The sum over the ranks. Not called when there is one rank."""
        ...

    def all_gather(self, logits: X, vocab_size: int) -> X:
        """The ranks' logits side by side. Not called when there is one rank."""
        ...

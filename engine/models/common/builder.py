"""The operations that a model is written in, the same for every back end, format and rank.

A model names a module's tensors, and gets back a function on activations. `X` is the back end's
own type for those: [rows, width], with a row for each token of the step. A function may overwrite
its inputs. A name stands for the tensor "name.weight", and for "name.bias" if a bias is asked for.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from .specs import AttentionSpec, Channels, ExpertsSpec, MlpSpec, NormSpec

X = TypeVar("X")
Op = Callable[[X], X]
# Adds x to the residual stream, if there is one yet. Returns (RMS norm of the sum, the sum).
Norm = Callable[[X, X | None], tuple[X, X]]


class Builder(Protocol[X]):
    def at(self, module: str) -> "Builder[X]":
        """A builder whose names are relative to `module`."""
        ...

    def has(self, tensor: str) -> bool: ...

    def progress(self, num_layers: int) -> Iterator[int]:
        """Counts through the layers, and reports each as loaded."""
        ...

    def embedding_and_head(
        self, embedding: str, head: str, scale: float = 1.0
    ) -> tuple[Callable[[], X], Op[X]]:
        """Returns (embed the step's tokens and multiply by `scale`, project to logits)."""
        ...

    def norm(self, name: str, spec: NormSpec) -> Norm[X]: ...

    def linear_to(self, outputs: Mapping[str, Channels], *, bias: bool = False) -> Op[X]:
        """Projects the hidden state by each named matrix, with the results side by side."""
        ...

    def linear_from(self, name: str, inputs: Channels, *, bias: bool = False) -> Op[X]:
        """Projects back to the hidden state."""
        ...

    def gated_linear(self, gate: str, up: str, spec: MlpSpec) -> Op[X]:
        """gate_function(gate(x)) * up(x)."""
        ...

    def attention(self, spec: AttentionSpec, q_norm: str, k_norm: str) -> Op[X]:
        """Takes [q | k | v]: normalises and rotates q and k, caches k and v, attends causally."""
        ...

    def experts(self, spec: ExpertsSpec, router: str, gate: str, up: str, down: str) -> Op[X]:
        """In the last three names, {} stands for an expert's number."""
        ...

    def stacked_experts(self, spec: ExpertsSpec, router: str, gate_up: str, down: str) -> Op[X]:
        """`gate_up` and `down` are whole names of tensors that hold all experts, gates first."""
        ...

    def select_logit_rows(self) -> Op[X]:
        """Drops the rows whose logits nobody needs."""
        ...


@dataclass(frozen=True, slots=True)
class CausalLM(Generic[X]):
    embed: Callable[[], X]  # [tokens, hidden]
    backbone: Op[X]  # to the final hidden states, [outputs, hidden]
    head: Op[X]  # to logits, [outputs, vocabulary]

    def __call__(self) -> X:
        return self.head(self.backbone(self.embed()))

"""A model's layers that, when called, record their work in a native program."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from ml_dtypes import bfloat16

from ...models.layers import Attention, Gate, Matrix, Norm, Weight
from ...weights.quantized import stack
from ._native import Matrix as Packed
from ._native import Program, Rows


class Activation:
    """Names a buffer of the program, for as long as the model holds on to it.

    Operations replay in the order of recording, so once the model has dropped an activation, any
    later operation may write to its buffer. A few buffers then serve every layer, from cache.
    """

    def __init__(self, rows: Rows, width: int, spare: list[Rows]) -> None:
        self.rows = rows
        self.width = width
        self._spare = spare

    def __del__(self) -> None:
        self._spare.append(self.rows)


class Recorder:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._spare: dict[int, list[Rows]] = defaultdict(list)  # by width
        self._rotary: dict[tuple[float, ...], Rows] = {}  # by frequencies

    def vocabulary(
        self, embedding: Matrix, head: Matrix | None, first_token: int, scale: float
    ) -> tuple[Callable[[], Activation], Callable[[Activation], Activation]]:
        size, hidden = embedding.shape
        table = self._program.pack(_array(embedding), None, [])

        def embed() -> Activation:
            out = self._new(hidden)
            self._program.embed(table, first_token, first_token + size, out.rows)
            return out

        return embed, self._product(table, size) if head is None else self.linear([head], None)

    def norm(self, weight: Weight, eps: float) -> Norm[Activation]:
        values = _floats(weight)

        def add_norm(x: Activation, residual: Activation | None) -> tuple[Activation, Activation]:
            addend, total = (None, x) if residual is None else (x.rows, residual)
            out = self._new(x.width)
            self._program.add_norm(addend, total.rows, values, eps, out.rows)
            return out, total

        return add_norm

    def linear(
        self, parts: Sequence[Matrix], bias: Weight | None
    ) -> Callable[[Activation], Activation]:
        weight = stack(parts)
        matrix = self._program.pack(_array(weight), None, [] if bias is None else _floats(bias))
        return self._product(matrix, len(weight))

    def gated_linear(
        self, gate: Matrix, up: Matrix, function: Gate
    ) -> Callable[[Activation], Activation]:
        return self._product(self._program.pack(_array(gate), _array(up), []), len(gate))

    def attention(self, spec: Attention) -> Callable[[Activation], Activation]:
        layer, eps, width = spec.layer, spec.eps, spec.num_heads * spec.head_dim
        q_norm, k_norm = [_floats(w) for w in spec.qk_norm] if spec.qk_norm else ([], [])
        frequencies = tuple(_floats(spec.frequencies))

        def attend(qkv: Activation) -> Activation:
            rotary, out = self._rotary_table(frequencies), self._new(width)
            self._program.attend(layer, q_norm, k_norm, eps, rotary, qkv.rows, out.rows)
            return out

        return attend

    def keep_outputs(self, x: Activation) -> Activation:
        out = self._new(x.width)
        self._program.keep_outputs(x.rows, out.rows)
        return out

    def all_reduce(self, x: Activation) -> Activation:
        from torch import from_numpy

        from ...collectives import all_reduce

        rows = x.rows
        self._program.call(lambda: all_reduce(from_numpy(rows.padded())))
        return x

    def all_gather(self, logits: Activation, vocab_size: int) -> Activation:
        from torch import from_numpy

        from ...collectives import all_gather

        out = self._new(vocab_size)

        def gather() -> None:
            whole = all_gather(from_numpy(logits.rows.padded()[:, : logits.width]), vocab_size)
            out.rows.resize(len(whole))
            out.rows.padded()[:, :vocab_size] = whole.numpy()

        self._program.call(gather)
        return out

    def _product(self, matrix: Packed, width: int) -> Callable[[Activation], Activation]:
        def linear(x: Activation) -> Activation:
            out = self._new(width)
            self._program.linear(matrix, x.rows, out.rows)
            return out

        return linear

    def _rotary_table(self, frequencies: tuple[float, ...]) -> Rows:
        """Each row's cosines and sines, computed once a step for all the layers."""
        if frequencies not in self._rotary:
            self._rotary[frequencies] = self._program.rows(2 * len(frequencies))
            self._program.rotary(list(frequencies), self._rotary[frequencies])
        return self._rotary[frequencies]

    def _new(self, width: int) -> Activation:
        spare = self._spare[width]
        return Activation(spare.pop() if spare else self._program.rows(width), width, spare)


def _array(matrix: Matrix) -> Weight:
    weight = stack([matrix])
    if weight.dtype == bfloat16:
        return weight.view(np.uint16)
    return weight.astype(np.float32, copy=False)


def _floats(vector: Weight) -> list[float]:
    values: list[float] = vector.astype(np.float32).tolist()
    return values

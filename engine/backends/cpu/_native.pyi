"""The C++ kernels in csrc/."""

from collections.abc import Callable, Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE: int

def instruction_sets() -> list[str]:
    """What this CPU can run, fastest first. "portable" is followed only by stand-ins."""

class Gate(Enum):
    silu = ...
    gelu_tanh = ...

class Role(Enum):
    plain = ...
    gate_and_up = ...
    gate = ...
    up = ...

class Matrix:
    """Packed weights. Valid while its program lives."""

    lead: int  # depths at the start that the input does not have
    first_column: int  # of the output
    gate: Gate

class Rows:
    """A buffer of activations. Valid while its program lives."""

    def resize(self, count: int, /) -> None: ...
    def padded(self) -> NDArray[np.float32]:
        """A view of what it holds now, with each row's padding."""

class Program:
    def __init__(
        self,
        instruction_set: str,
        threads: int,
        layers: int,
        heads: int,
        kv_heads: int,
        dim: int,
        kv_of_bytes: bool,
        /,
    ) -> None: ...
    @property
    def kv_head_bytes(self) -> int:
        """What one head's key, or its value, takes in the pool."""

    def allocate_pool(self, pages: int, /) -> None: ...
    def copy_page(self, source: int, destination: int, /) -> None: ...
    def save_pages(self, pages: list[int], /) -> NDArray[np.int16]:
        """The bits of [tokens, layers, keys or values, kv_heads, head_dim], until the next call."""

    def load_pages(self, pages: list[int], kv: NDArray[np.int16], /) -> None: ...
    def pack(
        self,
        kind: str,
        parts: list[NDArray[np.uint8]],
        quantize: bool,
        role: Role,
        bias: list[float],
        /,
    ) -> Matrix:
        """`parts` are [rows, bytes] of GGUF's type `kind`. `quantize` rounds floats to Q8_0."""

    def rows(self, width: int, /) -> Rows: ...

    # Each of these records an operation.
    def embed(
        self, table: Matrix, first_token: int, end_token: int, scale: float, out: Rows, /
    ) -> None: ...
    def rotary(self, frequencies: list[float], out: Rows, /) -> None: ...
    def add_norm(
        self, addend: Rows | None, residual: Rows, weight: list[float], eps: float, out: Rows
    ) -> None: ...
    def linear(self, matrices: list[Matrix], x: Rows, out: Rows, /) -> None: ...
    def experts(
        self,
        gate_up_and_down: list[tuple[list[Matrix], list[Matrix]]],
        width: int,
        top_k: int,
        normalize: bool,
        router_logits: Rows,
        x: Rows,
        out: Rows,
        /,
    ) -> None: ...
    def attend(
        self,
        layer: int,
        q_norm: list[float],
        k_norm: list[float],
        eps: float,
        scale: float,
        window: int,
        rotary: Rows,
        qkv: Rows,
        out: Rows,
        /,
    ) -> None: ...
    def keep_outputs(self, x: Rows, out: Rows, /) -> None: ...
    def call(self, callback: Callable[[], object], /) -> None: ...

    # These release the GIL.
    def run(
        self,
        tokens: NDArray[np.int32],
        positions: NDArray[np.int32],
        slots: NDArray[np.int32],
        page_table: NDArray[np.int32],
        output_rows: NDArray[np.int32],
        /,
    ) -> None: ...
    def draw(
        self,
        logits: NDArray[np.float32],
        draws: Sequence[tuple[float, int, float, float, int, int]],
        /,
    ) -> list[int]:
        """For each row: temperature, top-k, top-p, min-p, noise key, position."""

    def score(
        self, logits: NDArray[np.float32], tokens: Sequence[int], top: Sequence[int], /
    ) -> list[tuple[float, list[int], list[float]]]: ...

"""A model's layers that, when called, record their work in a native program."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from ...loading.formats.matrix import Matrix, Weight
from ...loading.layers import AttentionShard, ExpertsShard
from ...models.common.builder import Mix, Norm, Op
from ...models.common.specs import Gate
from ._native import Program, Rows
from .packer import Packer, Projection, floats

NO_WINDOW = 2**31 - 1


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


class RecordingLayers:
    def __init__(self, program: Program, *, quantize: bool = False) -> None:
        self._program = program
        self._packer = Packer(program, quantize)
        self._spare: dict[int, list[Rows]] = defaultdict(list)  # by width
        self._rotary: dict[tuple[float, ...], Rows] = {}  # by frequencies

    def embedding_and_head(
        self, embedding: Matrix, head: Matrix | None, first_token: int, scale: float
    ) -> tuple[Callable[[], Activation], Op[Activation]]:
        size, hidden = embedding.shape
        table = self._packer.plain([embedding])

        def embed() -> Activation:
            out = self._new(hidden)
            self._program.embed(table[0], first_token, first_token + size, scale, out.rows)
            return out

        return embed, self._product(table, size) if head is None else self.linear([head], None)

    def norm(self, weight: Weight, eps: float) -> Norm[Activation]:
        values = floats(weight)

        def add_norm(x: Activation, residual: Activation | None) -> tuple[Activation, Activation]:
            addend, total = (None, x) if residual is None else (x.rows, residual)
            out = self._new(x.width)
            self._program.add_norm(addend, total.rows, values, eps, out.rows)
            return out, total

        return add_norm

    def linear(self, parts: Sequence[Matrix], bias: Weight | None) -> Op[Activation]:
        return self._product(self._packer.plain(parts, bias), sum(map(len, parts)))

    def gated_linear(self, gate: Matrix, up: Matrix, function: Gate) -> Op[Activation]:
        return self._product(self._packer.gated(gate, up, function), len(gate))

    def router(self, weight: Weight, bias: Weight | None) -> Op[Activation]:
        return self._product(
            Packer(self._program, quantize=False).plain([weight], bias), len(weight)
        )

    def experts(self, shard: ExpertsShard) -> Mix[Activation]:
        matrices = [
            (self._packer.gated(gate, up, "silu"), self._packer.plain([down]))
            for gate, up, down in zip(shard.gates, shard.ups, shard.downs, strict=True)
        ]
        width, top_k, normalize = len(shard.gates[0]), shard.spec.top_k, shard.spec.normalize

        def mix(x: Activation, logits: Activation) -> Activation:
            out = self._new(x.width)
            self._program.experts(matrices, width, top_k, normalize, logits.rows, x.rows, out.rows)
            return out

        return mix

    def attention(self, spec: AttentionShard) -> Op[Activation]:
        layer, eps, width = spec.cache_index, spec.eps, spec.num_heads * spec.cache.head_dim
        q_norm, k_norm = [floats(w) for w in spec.qk_norm] if spec.qk_norm else ([], [])
        scale, window = spec.scale, min(spec.cache.window or NO_WINDOW, NO_WINDOW)
        frequencies = tuple(floats(spec.frequencies))

        def attend(qkv: Activation) -> Activation:
            rotary, out = self._rotary_table(frequencies), self._new(width)
            self._program.attend(
                layer, q_norm, k_norm, eps, scale, window, rotary, qkv.rows, out.rows
            )
            return out

        return attend

    def select_logit_rows(self, x: Activation) -> Activation:
        out = self._new(x.width)
        self._program.keep_outputs(x.rows, out.rows)
        return out

    def all_reduce(self, x: Activation) -> Activation:
        from torch import from_numpy

        from ...distributed.collectives import all_reduce

        rows = x.rows
        self._program.call(lambda: all_reduce(from_numpy(rows.padded())))
        return x

    def all_gather(self, logits: Activation, vocab_size: int) -> Activation:
        from torch import from_numpy

        from ...distributed.collectives import all_gather

        out = self._new(vocab_size)

        def gather() -> None:
            whole = all_gather(from_numpy(logits.rows.padded()[:, : logits.width]), vocab_size)
            out.rows.resize(len(whole))
            out.rows.padded()[:, :vocab_size] = whole.numpy()

        self._program.call(gather)
        return out

    def _product(self, matrices: Projection, width: int) -> Op[Activation]:
        def linear(x: Activation) -> Activation:
            out = self._new(width)
            self._program.linear(matrices, x.rows, out.rows)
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

"""The pieces in which what a model keeps of a prefix leaves and enters the pool."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from .spec import STATE_BYTES, KvLayout

# The KV of all layers, of those without a window, or of those with one; or the recurrent state.
Kind = Literal["all", "full", "window", "state"]


class Piece(NamedTuple):
    """One row for each token from `start` up to `end`.

    A state's row is the state after that token, and is a piece of its own.
    """

    kind: Kind
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class PieceSizes:
    """What the pieces of one model take."""

    row_bytes: dict[Kind, int]
    window: int  # the widest; 0 if the pool has no window tables

    @staticmethod
    def of(layout: KvLayout, value_bytes: int) -> "PieceSizes":
        windowed = sum(layer.num_values for layer in layout.layers if layer.window)
        row_bytes: dict[Kind, int] = {
            "all": layout.num_values * value_bytes,
            "full": (layout.num_values - windowed) * value_bytes,
            "window": windowed * value_bytes,
            "state": layout.state_values * STATE_BYTES,
        }
        window = max(filter(None, layout.windowed.windows), default=0)
        return PieceSizes(row_bytes, window and max(window, 2))  # as in `PoolShape`

    @property
    def kv(self) -> Kind:
        """The kind that page table 0 holds."""
        return "full" if self.window else "all"

    @property
    def has_snapshots(self) -> bool:
        return bool(self.window or self.row_bytes["state"])

    def num_bytes(self, *pieces: Piece) -> int:
        return sum((end - start) * self.row_bytes[kind] for kind, start, end in pieces)

    def window_start(self, position: int) -> int:
        """The first token whose windowed KV the token at `position` sees."""
        return max(position - self.window + 1, 0)

    def snapshots(self, positions: Iterable[int]) -> list[Piece]:
        """What it takes beside KV to resume at each of these. Windows that overlap are one."""
        pieces: list[Piece] = []
        for position in sorted(set(positions) - {0}):
            start = self.window_start(position)
            if self.row_bytes["state"]:
                pieces.append(Piece("state", position - 1, position))
            elif self.window:
                if pieces and start <= pieces[-1].end:
                    start = pieces.pop().start
                pieces.append(Piece("window", start, position))
        return pieces

    def of_pin(self, length: int, with_earlier: bool = True) -> list[Piece]:
        """The earlier snapshot serves a prompt that equals it, which computes its last token."""
        return [Piece(self.kv, 0, length), *self.snapshots([length - with_earlier, length])]


def split_all(pieces: Iterable[Piece], size: int, origin: int = 0) -> list[Piece]:
    """Cuts them wherever a multiple of `size` tokens has passed since `origin`."""
    found = []
    for kind, start, end in pieces:
        cuts = [start, *range(start - (start - origin) % size + size, end, size), end]
        found += [Piece(kind, first, last) for first, last in pairwise(cuts) if first < last]
    return found

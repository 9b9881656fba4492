"""What the prefix cache needs of a tier: a slower place for the KV that leaves the pool."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from ..step import PageId, StepPlan
from ..tasks import Job
from .keys import TOKEN_BYTES, Key
from .pieces import Piece, PieceSizes

BLOCK_TOKENS = 256  # unless a tier has reason for another size


@dataclass(slots=True, eq=False)
class KvBlock:
    """A piece of KV or state outside the pool, which is written and read as a whole."""

    state: Literal["pending", "stored", "gone"]


class BlockMatch(NamedTuple):
    """A block whose `piece` is right for a sequence from its start up to `end`."""

    block: KvBlock
    piece: Piece
    end: int
    # Gives all of the piece; if that fails, the block is gone. None if a `PageTier` lends it.
    read: Callable[[], Job[bytes]] | None
    is_imported: bool = False  # from a client's file, and not from a tier
    snapshot: int = 0  # the position of the snapshot to which it belongs; 0 for table 0's KV


class Wanted(NamedTuple):
    """The tokens of a sequence that the pool cannot spare it."""

    namespace: str
    tenant: str
    tokens: list[int]
    start: int  # it can resume here
    kv_start: int  # table 0's KV is there up to here, which may be further
    end: int
    # They are a pin's or an export's, which should also get the snapshot before their last token.
    is_held: bool


class Source(NamedTuple):
    """The pages that hold a piece. A window has one of every table for each page of tokens."""

    piece: Piece
    pages: list[PageId]

    def by_tokens(self, page_size: int) -> list[list[PageId]]:
        """Its pages, in one list for each page of tokens."""
        width = self._width(page_size)
        return [self.pages[at : at + width] for at in range(0, len(self.pages), width)]

    def cut(self, start: int, end: int, page_size: int) -> "Source":
        skipped, width = self.piece.start // page_size, self._width(page_size)
        low, high = start // page_size - skipped, -(-end // page_size) - skipped
        return Source(Piece(self.piece.kind, start, end), self.pages[low * width : high * width])

    def _width(self, page_size: int) -> int:
        return len(self.pages) // (-(-self.piece.end // page_size) - self.piece.start // page_size)


class Spill(NamedTuple):
    """Pages that are offered to a tier: one block of KV, or a snapshot with the KV before it."""

    namespace: str
    key: Key  # all tokens of the prefix
    pages: list[PageId]  # theirs in table 0
    start: int  # of the KV that is offered
    tenant: str
    owner: str | None  # one of its users; None if several share it
    snapshots: Sequence[Source] = ()  # rising

    def pieces(self, sizes: PieceSizes, block_tokens: int = 1) -> list[Piece]:
        kv = Piece(sizes.kv, self.start - self.start % block_tokens, len(self.key) // TOKEN_BYTES)
        return [kv, *sizes.snapshots(source.piece.end for source in self.snapshots)]

    def sources(self, piece: Piece, page_size: int) -> list[Source]:
        """Those that make up a piece, end to end."""
        kind, position, end = piece
        kv = Source(Piece(kind, 0, len(self.key) // TOKEN_BYTES), self.pages)
        found = []
        for source in self.snapshots if kind in ("window", "state") else [kv]:
            if position < (stop := min(source.piece.end, end)) and source.piece.start <= position:
                found.append(source.cut(position, stop, page_size))
                position = stop
        assert position == end
        return found


class KvSource(Protocol):
    def find(self, wanted: Wanted) -> list[BlockMatch]:
        """What there is, in order and perhaps with gaps.

        For a model that needs snapshots, each stretch of KV is followed by the snapshot at its end.
        """
        ...


class KvTier(KvSource, Protocol):
    """Called between steps, and never blocks. It may lose any block, which is then recomputed."""

    @property
    def block_tokens(self) -> int:
        """Blocks start at multiples of this, which is a multiple of the page size."""
        ...

    def can_keep(self, num_tokens: int) -> bool:
        """Whether that much KV is likely to be there later, if it is evicted now."""
        ...

    def store(self, spill: Spill) -> None:
        """Its last page or snapshot is being evicted. To keep it, give the `Saver` saves now."""
        ...


class PageTier(KvTier, Protocol):
    """A tier in pages of the runner's own, so that plans move its KV by number."""

    @property
    def step_pages(self) -> int:
        """How many a step should load."""
        ...

    def hold(self, wanted: Wanted) -> None:
        """Keep what `find` would give until the plan is made, whatever is stored meanwhile."""
        ...

    def lend(self, block: KvBlock) -> Source:
        """Its pages, for the plan that is being made to load."""
        ...

    def note_loaded(self, block: KvBlock) -> None:
        """The pool has all of it again, and will offer it again."""
        ...

    def note_eviction(self, page: PageId) -> None:
        """What this page of the pool holds may be overwritten from now on."""
        ...

    def plan(self, plan: StepPlan) -> None:
        """Add `host_saves` to a plan that lacks only those and the `Saver`'s."""
        ...

    def commit(self) -> None:
        """The oldest step with `host_saves` has ended."""
        ...

    def abandon_steps(self) -> None:
        """Those in flight have failed, so all that is not copied yet may be spoilt."""
        ...

    def erase(self, namespace: str, tokens: list[int], position: int) -> None:
        """Drop what holds `tokens` after `position`."""
        ...

    def invalidate(self, namespace: str, tokens: list[int]) -> None:
        """Drop what a sequence of these tokens may have written or read."""
        ...

    async def flush(self) -> None:
        """Wait until all that it has taken is copied."""
        ...

    def spills(self) -> Iterator[Spill]:
        """All that is copied, in its own pages and roughly in eviction's order."""
        ...

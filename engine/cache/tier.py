"""What the prefix cache needs of a tier: a slower place for the KV that leaves the pool."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from ..step import PageId
from ..tasks import Job
from .keys import Key

BLOCK_TOKENS = 256  # unless a tier has reason for another size


@dataclass(slots=True, eq=False)
class KvBlock:
    """The KV of consecutive tokens outside the pool, which is written and read as a whole."""

    start: int  # the position of its first token
    state: Literal["pending", "stored", "gone"]


class BlockMatch(NamedTuple):
    """A block that holds a sequence's tokens from its own start up to `end`."""

    block: KvBlock
    end: int
    read: Callable[[], Job[bytes]]  # all of the block's KV; if that fails, the block is gone
    is_imported: bool = False  # from a client's file, and not from a tier


class Spill(NamedTuple):
    """One block's pages in the pool, as they are offered to a tier."""

    namespace: str
    key: Key  # all tokens of the prefix, up to the block's end
    start: int
    pages: list[PageId]
    tenant: str
    owner: str | None  # one of its users; None if several share it


class KvTier(Protocol):
    """Called between steps, and never blocks. It may lose any block, which is then recomputed."""

    @property
    def block_tokens(self) -> int:
        """Blocks start at multiples of this, which is a multiple of the page size."""
        ...

    def can_keep(self, num_tokens: int) -> bool:
        """Whether that much KV is likely to be there later, if it is evicted now."""
        ...

    def store(self, spill: Spill) -> None:
        """The spill's last page is being evicted. To keep its KV, give the `Saver` a save now."""
        ...

    def find(
        self, namespace: str, tenant: str, tokens: list[int], position: int
    ) -> list[BlockMatch]:
        """What there is of `tokens` after `position`, in order and perhaps with gaps."""
        ...

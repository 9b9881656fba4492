"""What the disk tier holds, as an index in memory.

A prefix is stored in blocks that start at multiples of one size, each in a file of its own. A block
is found by a hash of all that precedes it, so prefixes share their common blocks, one that grows
adds only its end, and a block is of use whether those before it are in the pool, on disk or lost.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from operator import attrgetter
from typing import Literal

from ...keys import TOKEN_BYTES, Key, key_of, num_common_tokens
from ...tier import KvBlock

STALE_NANOSECONDS = 24 * 3600 * 10**9  # unused for so long, a block goes first whoever owns it


@dataclass(slots=True, eq=False)
class DiskBlock(KvBlock):
    prefix: str  # a hash of the namespace and of the tokens before `start`
    key: Key  # its own tokens
    num_bytes: int = 0
    num_pins: int = 0
    owner: str | None = None  # a user; None if several share it, or an earlier run wrote it
    used_at: int = 0  # Unix time in nanoseconds

    @property
    def num_tokens(self) -> int:
        return len(self.key) // TOKEN_BYTES

    @property
    def file_name(self) -> str:
        return sha256(self.prefix.encode() + self.key).hexdigest() + ".safetensors"


def split(namespace: str, packed: Key, size: int, position: int = 0) -> Iterator[DiskBlock]:
    """The blocks that would hold packed tokens, from the one in which `position` lies."""
    first = position - position % size
    hashed = sha256(f"{namespace}\n".encode() + packed[: first * TOKEN_BYTES])
    for start in range(first, len(packed) // TOKEN_BYTES, size):
        key = packed[start * TOKEN_BYTES : (start + size) * TOKEN_BYTES]
        yield DiskBlock(start, "pending", hashed.hexdigest(), key)
        hashed.update(key)


@dataclass(slots=True)
class _Holding:
    """One owner's part of the evictable blocks, in the same order."""

    blocks: OrderedDict[DiskBlock, None] = field(default_factory=OrderedDict)
    num_bytes: int = 0


class DiskIndex:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.target_bytes = max_bytes  # only pins go past this; it is lower on a small volume
        self.num_bytes = 0  # with those that are pending
        self.num_pinned_bytes = 0
        self._siblings: dict[str, list[DiskBlock]] = {}  # by prefix, sorted by key
        # Stored and not pinned, least recently used first.
        self._evictable: OrderedDict[DiskBlock, None] = OrderedDict()
        self._num_evictable_bytes = 0
        self._holdings: dict[str | None, _Holding] = {}
        self._heaviest = _Holding()  # as far as comparing each one that grows can tell

    def closest(self, wanted: DiskBlock) -> tuple[DiskBlock | None, int]:
        """The block that holds the most of `wanted`, and how many tokens that is."""
        siblings = self._siblings.get(wanted.prefix, [])
        middle = bisect_left(siblings, wanted.key, key=key_of)
        best, most = None, 0
        for block in siblings[max(middle - 1, 0) : middle + 1]:
            if (common := num_common_tokens(block.key, wanted.key)) > most:
                best, most = block, common
        return best, most

    def covering(self, wanted: DiskBlock) -> DiskBlock | None:
        block, count = self.closest(wanted)
        return block if count == wanted.num_tokens else None

    def alike(self, wanted: DiskBlock) -> list[DiskBlock]:
        """Those that begin with all of `wanted`, or are a beginning of it."""
        return [
            block
            for block in self._siblings.get(wanted.prefix, [])
            if block.key.startswith(wanted.key) or wanted.key.startswith(block.key)
        ]

    def superseded(self, block: DiskBlock) -> DiskBlock | None:
        """The block that `block` has made needless, by holding all that it does and more."""
        siblings = self._siblings[block.prefix]
        index = bisect_left(siblings, block.key, key=key_of)
        shorter = siblings[index - 1]
        if index and block.key.startswith(shorter.key) and shorter in self._evictable:
            return shorter
        return None

    def has_room(self, block: DiskBlock, to_pin: bool) -> bool:
        """Once all that can be evicted has been."""
        limit = self.max_bytes if to_pin else self.target_bytes
        return self.num_bytes - self._num_evictable_bytes + block.num_bytes <= limit

    def add(self, block: DiskBlock) -> None:
        insort(self._siblings.setdefault(block.prefix, []), block, key=key_of)
        self.num_bytes += block.num_bytes
        self._update_evictable(block)

    def mark_stored(self, block: DiskBlock) -> None:
        block.state = "stored"
        self._update_evictable(block)

    def victim(self, now: int) -> DiskBlock | None:
        """The next to remove while the target is exceeded, so that no one user flushes the rest."""
        if self.num_bytes <= self.target_bytes or not self._evictable:
            return None
        oldest = next(iter(self._evictable))
        is_fair = self._heaviest.num_bytes * len(self._holdings) <= self._num_evictable_bytes
        if is_fair or now - oldest.used_at > STALE_NANOSECONDS:
            return oldest
        return next(iter(self._heaviest.blocks))

    def remove(self, block: DiskBlock) -> None:
        siblings = self._siblings[block.prefix]
        del siblings[bisect_left(siblings, block.key, key=key_of)]
        if not siblings:
            del self._siblings[block.prefix]
        self.num_bytes -= block.num_bytes
        self.num_pinned_bytes -= block.num_bytes if block.num_pins else 0
        block.state = "gone"
        self._update_evictable(block)

    def touch(self, block: DiskBlock, now: int) -> None:
        block.used_at = now
        if block in self._evictable:
            self._evictable.move_to_end(block)
            self._holdings[block.owner].blocks.move_to_end(block)

    def pin(self, block: DiskBlock, change: Literal[1, -1]) -> None:
        was_pinned = bool(block.num_pins)
        block.num_pins += change
        if block.state != "gone":
            self.num_pinned_bytes += (bool(block.num_pins) - was_pinned) * block.num_bytes
        self._update_evictable(block)

    def _update_evictable(self, block: DiskBlock) -> None:
        evictable = block.state == "stored" and not block.num_pins
        if evictable == (block in self._evictable):
            return
        holding = self._holdings.setdefault(block.owner, _Holding())
        change = block.num_bytes if evictable else -block.num_bytes
        holding.num_bytes += change
        self._num_evictable_bytes += change
        if evictable:
            self._evictable[block] = holding.blocks[block] = None
            self._heaviest = max(self._heaviest, holding, key=attrgetter("num_bytes"))
        else:
            del self._evictable[block], holding.blocks[block]
            if not holding.blocks:
                del self._holdings[block.owner]

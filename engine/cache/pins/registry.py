"""The list of pins, with their hits, their expiry and their share of the pool."""

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from dataclasses import dataclass, field

from ....ipc.calls import PinLocation
from ....ipc.sequences import SequenceId
from ..keys import TOKEN_BYTES, Key, key_of, num_common_tokens, pack
from ..lease import Lease, PrefixMatch
from ..prefix_cache import PrefixCache
from ..tiers.disk.index import DiskBlock
from ..tiers.disk.records import PinRecord


@dataclass(slots=True, eq=False)
class PinnedPrefix:
    record: PinRecord
    key: Key = field(init=False)  # its tokens, packed
    lease: Lease | None = None  # while it is held in the pool
    blocks: list[DiskBlock] = field(default_factory=list)  # pinned on disk: all its KV, or none
    recorded: bool = False  # its record is on disk
    hits: int = 0

    def __post_init__(self) -> None:
        self.key = pack(self.record.tokens)

    @property
    def stored(self) -> bool:
        return bool(self.blocks) and all(block.state == "stored" for block in self.blocks)

    @property
    def on_disk(self) -> bool:
        return self.recorded and self.stored

    @property
    def tier(self) -> PinLocation:
        return "memory" if self.lease else "disk" if self.stored else "none"


class PinRegistry:
    def __init__(self, cache: PrefixCache) -> None:
        self.by_name: dict[tuple[str, str], PinnedPrefix] = {}  # by namespace and name
        self.needs_refill = False  # a pin that is out of a tier may now have a place there
        self.may_be_unwritten = False  # so that refill must see to the disk too
        self.num_tokens = 0  # of all pins, counting what they share each time
        self._cache, self._pool = cache, cache.pool
        self._by_tokens: dict[str, list[PinnedPrefix]] = {}  # by namespace, sorted by key
        self._resident: OrderedDict[PinnedPrefix, None] = OrderedDict()  # least recently hit first
        self._expiries: list[tuple[float, str, str]] = []  # sorted
        self._displacers: set[SequenceId] = set()  # those to which a pin has given way

    @property
    def max_pages(self) -> int:
        """Half of what the system prompt leaves."""
        return self._pool.num_usable // 2

    @property
    def num_pages(self) -> int:
        return self._pool.num_pinned - len(self._pool.system)

    @property
    def displaced(self) -> bool:
        return bool(self._displacers)

    @property
    def next_expiry(self) -> float | None:
        return self._expiries[0][0] if self._expiries else None

    def expired(self, now: float) -> PinnedPrefix | None:
        if self._expiries and self._expiries[0][0] <= now:
            return self.by_name[self._expiries[0][1:]]
        return None

    def in_namespace(self, namespace: str) -> list[PinnedPrefix]:
        return self._by_tokens.get(namespace, [])

    def with_same_name(self, pin: PinnedPrefix) -> PinnedPrefix | None:
        """The listed pin of that name, which may be `pin` itself."""
        return self.by_name.get((pin.record.namespace, pin.record.name))

    def is_listed(self, pin: PinnedPrefix) -> bool:
        """It may have been unpinned or replaced while a task was waiting."""
        return self.with_same_name(pin) is pin

    def add(self, pin: PinnedPrefix) -> None:
        record = pin.record
        self.by_name[record.namespace, record.name] = pin
        self.num_tokens += len(record.tokens)
        insort(self._by_tokens.setdefault(record.namespace, []), pin, key=key_of)
        if record.expires_at is not None:
            insort(self._expiries, (record.expires_at, record.namespace, record.name))

    def remove(self, pin: PinnedPrefix) -> None:
        record = pin.record
        del self.by_name[record.namespace, record.name]
        self.num_tokens -= len(record.tokens)
        pins = self._by_tokens[record.namespace]
        del pins[pins.index(pin, bisect_left(pins, pin.key, key=key_of))]
        if not pins:
            del self._by_tokens[record.namespace]
        if record.expires_at is not None:
            self._expiries.remove((record.expires_at, record.namespace, record.name))
        if pin.lease:
            self._release(pin)
            self.needs_refill = True

    def count_hits(self, namespace: str, prompt: list[int]) -> None:
        if not (pins := self._by_tokens.get(namespace)):
            return
        key, end = pack(prompt), len(pins)
        # A pin that begins the prompt sorts before it, and begins every pin between the two.
        while end := bisect_right(pins, key, hi=end, key=key_of):
            end -= 1
            pin = pins[end]
            if key.startswith(pin.key):
                pin.hits += 1
                if pin.lease:
                    self._resident.move_to_end(pin)
            else:
                key = key[: num_common_tokens(key, pin.key) * TOKEN_BYTES]

    def may_fit(self, pin: PinnedPrefix) -> bool:
        """Whether the share has room for a pin, in place of any of its name."""
        tokens = pin.record.tokens
        match = self._cache.match(pin.record.namespace, tokens, len(tokens))
        return (
            self.num_pages - self._num_freed_by(pin, match) + match.num_unpinned <= self.max_pages
        )

    def hold(self, pin: PinnedPrefix, lease: Lease) -> bool:
        """Keep the lease if the share has room once `pin` replaces any of its name, or end it."""
        self._cache.pin(lease)
        if self.num_pages - self._num_freed_by(pin) > self.max_pages:
            self._cache.unpin(lease)
            return False
        pin.lease = lease
        self._resident[pin] = None
        return True

    def release_pin_for(self, sequence: SequenceId) -> bool:
        """Release a pin's pages until a sequence has finished. False if no pin holds any."""
        if not self._resident:
            return False
        self._release(next(iter(self._resident)))
        self._displacers.add(sequence)
        return True

    def note_finished(self, sequence: SequenceId) -> None:
        if sequence in self._displacers:
            self._displacers.remove(sequence)
            self.needs_refill = True

    def note_unwritten(self) -> None:
        self.needs_refill = self.may_be_unwritten = True

    def _num_freed_by(self, pin: PinnedPrefix, besides: PrefixMatch | None = None) -> int:
        """Pages that only the pin which `pin` would replace holds."""
        old = self.with_same_name(pin)
        return old.lease.num_pinned_alone(besides) if old and old.lease else 0

    def _release(self, pin: PinnedPrefix) -> None:
        assert pin.lease is not None
        self._cache.unpin(pin.lease)
        pin.lease = None
        del self._resident[pin]

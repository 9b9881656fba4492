"""Chooses the replica that runs a sequence, by remembering which prompts each one was sent."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate

from ...ipc.sequences import CacheOptions

BLOCK = 16  # tokens; prefixes are compared in whole blocks
MAX_BLOCKS = 2**17  # remembered for one replica, about 20 MB
TIE_BLOCKS = 4  # a prefix that is longer by less than this saves next to nothing

# A replica is overloaded when its load passes MAX_RATIO times the lowest, plus a slack.
MAX_RATIO = 1.5
RUNNING_SLACK = 8  # sequences
RECENT_SLACK = 2  # conversations
RECENT_DECAY = 0.99  # for each new conversation, so that about the last hundred count


class _CachedPrefixes:
    """What one replica's cache probably holds. Like the cache, it forgets the least recent."""

    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self._prefixes: OrderedDict[int, None] = OrderedDict()
        self._prompts: OrderedDict[int, None] = OrderedDict()  # those not yet continued

    def match(self, prefixes: list[int]) -> int:
        """The number of leading blocks that are held."""
        held = self._prefixes
        return bisect_left(prefixes, True, lo=1, key=lambda prefix: prefix not in held) - 1

    def continued(self, prompt: list[int], prefixes: list[int], num_blocks: int) -> int | None:
        """An earlier prompt that `prompt` begins with, and that ends where the match does."""
        start = num_blocks * BLOCK
        for end in range(min(start + BLOCK - 1, len(prompt)), start - 1, -1):
            if (key := _key(prompt, prefixes, end)) in self._prompts:
                return key
        return None

    def add(self, prompt: list[int], prefixes: list[int], continued: int | None) -> None:
        if continued is not None:
            del self._prompts[continued]  # whoever else begins with it starts a new conversation
        self._touch(self._prompts, [_key(prompt, prefixes, len(prompt))])
        self.add_blocks(prefixes)

    def add_blocks(self, prefixes: list[int]) -> None:
        self._touch(self._prefixes, prefixes[:0:-1])  # ends go first, as `match` relies on

    def _touch(self, table: OrderedDict[int, None], keys: list[int]) -> None:
        for key in keys:
            table[key] = None
            table.move_to_end(key)
        while len(table) > self._max_blocks:
            table.popitem(last=False)


class Router:
    """A sequence goes to the replica that holds its longest prefix, unless that one is overloaded.

    A prompt that extends an earlier one continues a conversation, and only running sequences count
    as load for it. Any other starts one, and then recently started conversations count too: they
    will be back, so a shared system prompt must not draw them all to one replica.
    """

    def __init__(self, num_replicas: int, num_pool_tokens: int, num_slots: int) -> None:
        self._max_blocks = min(num_pool_tokens // BLOCK + 1, MAX_BLOCKS)
        self._caches = [_CachedPrefixes(self._max_blocks) for _ in range(num_replicas)]
        self._recent = [0.0] * num_replicas
        self._num_slots = num_slots

    def forget(self, replica: int) -> None:
        """The replica has lost its cache."""
        self._caches[replica] = _CachedPrefixes(self._max_blocks)
        self._recent[replica] = 0.0

    def route(
        self, prompt: list[int], running: Sequence[int], cache: CacheOptions, usable: Sequence[int]
    ) -> int:
        """`running[i]` counts the unfinished sequences of replica i."""
        if len(self._caches) == 1:
            return 0
        if not cache.read and cache.max_stored_tokens == 0:
            return min(usable, key=running.__getitem__)
        prefixes = _prefixes(prompt, cache.namespace)
        replicas = [i for i in usable if running[i] < self._num_slots]
        replicas = _not_overloaded(replicas or usable, running, RUNNING_SLACK)
        matches = {i: self._caches[i].match(prefixes) for i in replicas}
        for replica in _longest(replicas, matches):
            continued = self._caches[replica].continued(prompt, prefixes, matches[replica])
            if continued is not None:
                break
        else:
            replicas = _longest(_not_overloaded(replicas, self._recent, RECENT_SLACK), matches)
            replica = min(replicas, key=lambda i: (running[i], self._recent[i]))
            self._recent = [count * RECENT_DECAY for count in self._recent]
            self._recent[replica] += 1
            continued = None
        limit = cache.max_stored_tokens
        if limit is None or limit >= len(prompt):
            self._caches[replica].add(prompt, prefixes, continued)
        else:
            self._caches[replica].add_blocks(prefixes[: limit // BLOCK + 1])
        return replica


def _prefixes(prompt: list[int], namespace: str) -> list[int]:
    """Item i is a hash of the first i blocks. A collision costs a cache miss and no more."""
    blocks = zip(*[iter(prompt)] * BLOCK, strict=False)
    return list(accumulate(map(hash, blocks), lambda *pair: hash(pair), initial=hash(namespace)))


def _key(prompt: list[int], prefixes: list[int], length: int) -> int:
    """A hash of exactly the first `length` tokens."""
    num_blocks = length // BLOCK
    return hash((prefixes[num_blocks], *prompt[num_blocks * BLOCK : length]))


def _not_overloaded(replicas: Sequence[int], loads: Sequence[float], slack: int) -> list[int]:
    limit = MAX_RATIO * min(loads[i] for i in replicas) + slack
    return [i for i in replicas if loads[i] <= limit]


def _longest(replicas: list[int], matches: dict[int, int]) -> list[int]:
    """Those that tie for the longest match, the very longest first."""
    ranked = sorted(replicas, key=matches.__getitem__, reverse=True)
    return [i for i in ranked if matches[ranked[0]] - matches[i] < TIE_BLOCKS]

"""Chooses which of a tenant's cached pages is evicted next, so that each user keeps a share."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import ceil

from .part_queue import PartQueue
from .tree import Holding, Node, Part

IDLE_SECONDS = 1800.0  # after which a user's pages go first, however few they are
SMALL_SHARE = 1 / 16  # of the tenant's part
MAX_PAGES_IN_A_ROW = 32  # from one user, before the users are compared again
COMMON = "\0"  # in place of a user, for the snapshots that several have used


@dataclass(slots=True, eq=False)
class _Account:
    user: str
    num_pages: int = 0  # cached or in use
    # Least recently used first. All that hangs below one of these is the same user's, and is
    # released before it, so the first is always a leaf.
    cached: OrderedDict[Node, None] = field(default_factory=OrderedDict)
    parts: PartQueue = field(default_factory=PartQueue)
    num_cached: int = 0  # the pages of both
    active_at: float = 0.0
    rank: tuple[int, str] | None = None  # its entry in the ranking


class UserShares:
    """Counts each page against its owner. Pages that users have in common count against nobody."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._accounts: dict[str, _Account] = {}  # of those who own a page
        # These two list the accounts that have cached pages.
        self._by_activity: OrderedDict[_Account, None] = OrderedDict()
        self._ranking: list[tuple[int, str]] = []  # by pages held; right but for `_changed`
        self._changed: set[_Account] = set()
        self._evicting = _Account("")
        self._num_left_to_evict = 0
        self._spare: OrderedDict[Part, None] = OrderedDict()  # nobody's, and the first to go
        self._num_spare_pages = 0
        self._num_activities = 0

    @property
    def has_cached(self) -> bool:
        return bool(self._by_activity or self._spare)

    def set_owner(self, node: Holding, user: str | None) -> None:
        """Change the owner of a node that is not queued for eviction."""
        if node.owner is not None:
            account = self._accounts[node.owner]
            account.num_pages -= node.size
            self._changed.add(account)
            if not account.num_pages:
                del self._accounts[node.owner]
                self._rank(account)
                self._changed.remove(account)
        node.owner = user
        if user is not None:
            if (heir := self._accounts.get(user)) is None:
                heir = self._accounts[user] = _Account(user)
            heir.num_pages += node.size
            self._changed.add(heir)

    def enqueue(self, node: Holding) -> None:
        if node.owner is None:
            if isinstance(node, Part):
                self._spare[node] = None
                self._num_spare_pages += node.size
            return
        account = self._accounts[node.owner]
        if not account.num_cached:
            self._by_activity[account] = None
            account.active_at = self._clock()
            self._changed.add(account)
        account.num_cached += node.size
        if isinstance(node, Node):
            account.cached[node] = None
        elif isinstance(node, Part):
            account.parts.add(node, self._num_activities)

    def move(self, node: Node, last: bool) -> None:
        """To either end of the queue that it is in, if it is in one."""
        if node.owner is not None:
            self._accounts[node.owner].cached.move_to_end(node, last)

    def dequeue(self, node: Holding) -> None:
        if node.owner is None:
            if isinstance(node, Part):
                del self._spare[node]
                self._num_spare_pages -= node.size
            return
        account = self._accounts[node.owner]
        if isinstance(node, Node):
            del account.cached[node]
        elif isinstance(node, Part):
            account.parts.remove(node)
        account.num_cached -= node.size
        if not account.num_cached:
            del self._by_activity[account]
            self._changed.add(account)

    def note_activity(self, user: str) -> None:
        if (account := self._accounts.get(user)) and account.num_cached:
            account.active_at = self._clock()
            self._by_activity.move_to_end(account)
        self._num_activities += user != COMMON
        self._num_left_to_evict = 0
        self._rank_changed()  # or the first eviction would have everyone to rank

    def victim(self, num_pages: int) -> Holding:
        """The next to be evicted. `num_pages` is what users divide between them.

        KV goes before snapshots only if none of them needs it.
        """
        if self._spare:
            return next(iter(self._spare))
        if self._num_left_to_evict <= 0 or not self._evicting.num_cached:
            self._evicting, self._num_left_to_evict = self._choose_account(num_pages)
        account = self._evicting
        if account.parts and (not account.cached or any(next(iter(account.cached)).dependents())):
            victim: Holding = account.parts.first(self._num_activities)
        else:
            victim = next(iter(account.cached))
        self._num_left_to_evict -= victim.size
        return victim

    def num_in_use(self, user: str) -> int:
        account = self._accounts.get(user)
        return account.num_pages - account.num_cached if account else 0

    def crowds_out(self, user: str, num_wanted: int, num_evicted: int, num_pages: int) -> bool:
        """Whether evictions would hit users within their share, while `user` is over it."""
        account = self._accounts.get(user)
        num_evicted -= self._num_spare_pages
        if account is None or num_evicted <= account.num_cached:
            return False
        share = self._fair_share(num_pages)
        if self.num_in_use(user) + num_wanted <= max(share, SMALL_SHARE * num_pages):
            return False
        self._rank_changed()
        num_evicted -= account.num_cached
        for num_held, other in reversed(self._ranking):
            if other == user:
                continue
            if num_held <= share:
                return not self._is_idle(next(iter(self._by_activity)))
            num_evicted -= min(ceil(num_held - share), self._accounts[other].num_cached)
            if num_evicted <= 0:
                break
        return False

    def queued(self) -> Iterator[Node]:
        """Every cached node that has an owner, the least recently active user's first."""
        for account in self._by_activity:
            yield from account.cached

    def queued_parts(self) -> Iterator[Part]:
        yield from self._spare
        for account in self._by_activity:
            yield from account.parts.parts()

    def _choose_account(self, num_pages: int) -> tuple[_Account, int]:
        """Whose pages are evicted next, and how many."""
        longest_absent = next(iter(self._by_activity))
        if len(self._by_activity) > 1 and not self._is_idle(longest_absent):
            self._rank_changed()
            num_held, user = self._ranking[-1]
            if (excess := num_held - self._fair_share(num_pages)) > 0:
                return self._accounts[user], min(ceil(excess), MAX_PAGES_IN_A_ROW)
        return longest_absent, MAX_PAGES_IN_A_ROW

    def _fair_share(self, num_pages: int) -> float:
        # In a crowd there is slack, so that the longest absent lose all. With equal shares each
        # newcomer would thin out the rest, until nobody held enough to be of use.
        equal = num_pages / len(self._accounts)
        return max(equal, min(2 * equal, SMALL_SHARE * num_pages))

    def _is_idle(self, account: _Account) -> bool:
        return self._clock() - account.active_at > IDLE_SECONDS

    def _rank_changed(self) -> None:
        while self._changed:
            self._rank(self._changed.pop())

    def _rank(self, account: _Account) -> None:
        if account.rank:
            del self._ranking[bisect_left(self._ranking, account.rank)]
        account.rank = (account.num_pages, account.user) if account.num_cached else None
        if account.rank:
            insort(self._ranking, account.rank)

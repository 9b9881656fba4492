"""Divides the pool between tenants, each of whose users then divide its part."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from math import inf

from ...fairness.shares import Shares
from .owner import Owner
from .tree import Holding, Node, Part
from .user_shares import IDLE_SECONDS, UserShares


@dataclass(slots=True, eq=False)
class _Account:
    tenant: str
    users: UserShares
    active_at: float
    num_pages: int = 0  # cached or in use, with those that its users have in common
    num_cached: int = 0


class TenantShares:
    """Counts each page against a tenant. A method's `num_pages` is what is not pinned."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        # Of those who hold a page that is not pinned, the least recently active first.
        self._accounts: OrderedDict[str, _Account] = OrderedDict()
        self._pinned: Counter[str] = Counter()
        self._asked_at: dict[str, float] = {}  # unlike activity, upkeep of pins does not count
        self._held: Shares[_Account] = Shares()  # with their pins; right but for `_changed`
        self._changed: set[_Account] = set()

    def add(self, node: Holding, user: str | None = None) -> None:
        """Count a page that is in use against its tenant, and against `user` if there is one."""
        if node.num_pins:
            self._count_pinned(node.tenant, node.size)
            return
        account = self._accounts.get(node.tenant)
        if account is None:
            account = _Account(node.tenant, UserShares(self._clock), self._clock())
            self._accounts[node.tenant] = account
        account.num_pages += node.size
        self._changed.add(account)
        account.users.set_owner(node, user)

    def remove(self, node: Holding) -> None:
        """The opposite of `add`."""
        if node.num_pins:
            self._count_pinned(node.tenant, -node.size)
            return
        account = self._accounts[node.tenant]
        account.users.set_owner(node, None)
        account.num_pages -= node.size
        self._changed.add(account)
        if not account.num_pages:
            del self._accounts[node.tenant]
            self._changed.remove(account)
            self._held.add(account, -self._held[account])

    def users_of(self, node: Holding) -> UserShares:
        """The node must not be pinned."""
        return self._accounts[node.tenant].users

    def mark_cached(self, node: Holding) -> None:
        account = self._accounts[node.tenant]
        account.num_cached += node.size
        account.users.enqueue(node)

    def mark_in_use(self, node: Holding) -> None:
        account = self._accounts[node.tenant]
        account.num_cached -= node.size
        account.users.dequeue(node)

    def note_activity(self, owner: Owner) -> None:
        if account := self._accounts.get(owner.tenant):
            account.active_at = self._clock()
            self._accounts.move_to_end(owner.tenant)
            account.users.note_activity(owner.user)
        if len(self._accounts) > 1:
            self._rank_changed()  # or the first eviction would have everyone to rank

    def note_request(self, tenant: str) -> None:
        self._asked_at[tenant] = self._clock()

    def note_unpinned(self, tenant: str) -> None:
        """Pages that an absent tenant's pin has let go are the first to be evicted."""
        if self.is_absent(tenant) and (account := self._accounts.get(tenant)):
            account.active_at = -inf
            self._accounts.move_to_end(tenant, last=False)

    def is_absent(self, tenant: str) -> bool:
        return self._clock() - self._asked_at.get(tenant, -inf) > IDLE_SECONDS

    def victim(self, num_pages: int) -> Holding:
        """The next to be evicted: an idle tenant's, or else of the tenant that holds most."""
        if len(self._accounts) == 1:
            (account,) = self._accounts.values()
            return account.users.victim(num_pages)
        account = next(each for each in self._first_to_lose() if each.users.has_cached)
        return account.users.victim(account.num_pages)

    def num_in_use(self, tenant: str) -> int:
        account = self._accounts.get(tenant)
        return account.num_pages - account.num_cached if account else 0

    def num_pinned(self, tenant: str) -> int:
        return self._pinned[tenant]

    def pinned_by_others(self, tenant: str) -> dict[str, int]:
        return {other: count for other, count in self._pinned.items() if other != tenant}

    def num_in_use_by_others(self, tenant: str) -> int:
        return sum(self.num_in_use(other) for other in self._accounts if other not in (tenant, ""))

    def num_in_use_by(self, owner: Owner) -> int:
        account = self._accounts.get(owner.tenant)
        return account.users.num_in_use(owner.user) if account else 0

    @property
    def are_several_active(self) -> bool:
        latest_first = (each for each in reversed(self._accounts.values()) if each.tenant)
        return any(not self._is_idle(second) for second in islice(latest_first, 1, 2))

    def crowds_out(self, tenant: str, num_wanted: int, num_evicted: int, num_pages: int) -> bool:
        """Whether evictions would hit tenants within their share, while `tenant` is over it."""
        own = self._accounts.get(tenant)
        if own is None or len(self._accounts) == 1 or num_evicted <= own.num_cached:
            return False
        num_pages += sum(count for each, count in self._pinned.items() if each in self._accounts)
        share = num_pages // len(self._accounts)
        if self._holding(own) - own.num_cached + num_wanted <= share:
            return False
        num_evicted -= own.num_cached
        for account in self._first_to_lose():
            if account is own:
                continue
            num_kept = 0 if self._is_idle(account) else share
            num_spare = min(max(self._holding(account) - num_kept, 0), account.num_cached)
            if (num_evicted := num_evicted - num_spare) <= 0:
                return False
            if self._holding(account) <= num_kept:  # and so are all after it
                break
        return True

    def crowds_out_users(
        self, owner: Owner, num_wanted: int, num_evicted: int, num_pages: int, num_free: int
    ) -> bool:
        """As `crowds_out`, between the users of one tenant and within its part."""
        account = self._accounts.get(owner.tenant)
        if account is None or num_evicted <= 0:
            return False
        num_within_reach = account.num_pages + num_free
        part = max(num_within_reach, num_pages // len(self._accounts))
        if len(self._accounts) > 1:
            part += sum(each.num_cached for each in self._idle() if each is not account)
        num_evicted -= part - num_within_reach
        return account.users.crowds_out(owner.user, num_wanted, num_evicted, part)

    def num_kept_from(self, tenant: str, num_usable: int) -> int:
        """What the other tenants have in use, or hold within their shares and are not absent."""
        held = self._pinned.copy()
        for other, account in self._accounts.items():
            held[other] += account.num_pages
        # Beside other tenants, the nameless one only holds what the server computed for itself.
        present = [each for each in held if each not in (tenant, "") and not self.is_absent(each)]
        share = num_usable // (len(present) + 1)
        stored = (min(held[other], share) - self.num_in_use(other) for other in present)
        return self.num_in_use_by_others(tenant) + sum(max(count, 0) for count in stored)

    def queued(self) -> Iterator[Node]:
        """Every cached node that has an owner, the least recently active tenant's first."""
        for account in self._accounts.values():
            yield from account.users.queued()

    def queued_parts(self) -> Iterator[Part]:
        for account in self._accounts.values():
            yield from account.users.queued_parts()

    def _count_pinned(self, tenant: str, change: int) -> None:
        if tenant:  # the nameless one either is alone or has only the system prompt
            self._pinned[tenant] += change
            if not self._pinned[tenant]:
                del self._pinned[tenant]
            if tenant in self._accounts:
                self._changed.add(self._accounts[tenant])

    def _holding(self, account: _Account) -> int:
        return account.num_pages + self._pinned[account.tenant]

    def _first_to_lose(self) -> Iterator[_Account]:
        yield from self._idle()
        self._rank_changed()
        yield from (each for each in self._held.heaviest_first() if not self._is_idle(each))

    def _idle(self) -> Iterator[_Account]:
        return takewhile(self._is_idle, self._accounts.values())

    def _is_idle(self, account: _Account) -> bool:
        return self._clock() - account.active_at > IDLE_SECONDS

    def _rank_changed(self) -> None:
        while self._changed:
            account = self._changed.pop()
            self._held.add(account, self._holding(account) - self._held[account])

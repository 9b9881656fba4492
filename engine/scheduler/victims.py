"""Chooses which tenant's sequences are preempted. Which of them is for its `Tenancy` to say."""

from collections import deque
from itertools import takewhile
from operator import attrgetter

from ...fairness.shares import Shares
from ..cache.lease import Freeing, PrefixMatch
from ..cache.owner import Owner
from ..cache.prefix_cache import PrefixCache
from .sequence import Running
from .tenancy import Tenancy

Heaviest = tuple[Tenancy | None, str | None]


class Victims:
    """The oldest running sequence never gives way while it has at most half of the pool.

    A longer one fails once the other tenants leave it no room. So every sequence finishes.
    """

    def __init__(self, cache: PrefixCache) -> None:
        self.places: Shares[Tenancy] = Shares()  # the slots that each tenant holds
        self._pool = cache.pool

    def when_full(self) -> Running:
        """Who gives way when several are running and no page is left."""
        tenancies = sorted(self.places.heaviest_first(), key=attrgetter("num_pages"), reverse=True)
        return next(line[0] for tenancy in tenancies if (line := self._line(tenancy)))

    def heaviest(self, taker: Tenancy) -> Heaviest:
        """Of those with several sequences running: the heaviest tenant, and user of `taker`'s."""
        several = takewhile(lambda each: len(each.running) > 1, self.places.heaviest_first())
        return max(several, key=attrgetter("num_pages"), default=None), taker.heaviest_user()

    def for_caches(
        self, taker: Tenancy, user: str, num_wanted: int, heaviest: Heaviest
    ) -> Running | None:
        """Who gives way so that the pages that `user` wants evict nobody within their share."""
        (tenancy, heavy_user), pool = heaviest, self._pool
        if tenancy and pool.crowds_out(tenancy.tenant, taker.tenant, num_wanted):
            return tenancy.victims()[0]
        if heavy_user is None:
            return None
        if pool.crowds_out_users(Owner(taker.tenant, heavy_user), user, num_wanted):
            return taker.victims(heavy_user)[0]
        return None

    def for_tenant(
        self, taker: Tenancy, match: PrefixMatch, has_slot: bool
    ) -> list[Running] | None:
        """Those who make room for one more of `taker`'s, since their tenants hold more than it
        then would. None if it has no such claim, or if they would not be enough.
        """
        victims, lines = [], dict[Tenancy, deque[Running]]()
        pages: Shares[Tenancy] = Shares()
        for tenancy in self.places.heaviest_first():
            pages.add(tenancy, tenancy.num_pages)
        num_missing = match.num_unlocked - self._pool.num_available
        if has_slot:
            lender = pages.who_gives_way(taker, match.num_unlocked)
            if lender and num_missing <= 0:
                return []
        else:
            lender = self.places.who_gives_way(taker, 1)
        freeing = Freeing(match)
        while lender:
            if lender not in lines:
                lines[lender] = deque(self._line(lender))
            if lines[lender]:
                victims.append(lines[lender].popleft())
                num_freed = freeing.add(victims[-1].lease)
                if (num_missing := num_missing - num_freed) <= 0:
                    return victims
                pages.add(lender, -num_freed)
            else:
                pages.add(lender, -pages[lender])
            lender = pages.who_gives_way(taker, match.num_unlocked)
        return None

    def for_user(
        self, tenancy: Tenancy, spare: deque[Running], match: PrefixMatch, has_slot: bool
    ) -> list[Running] | None:
        """As many of `spare` as make room for one more of the same tenant. None if too few."""
        victims: list[Running] = []
        num_wanted, tenant = match.num_unlocked, tenancy.tenant
        freeing = Freeing(match)
        while (
            num_wanted > self._pool.num_available
            or not (has_slot or victims)
            or (num_wanted > 0 and self._pool.crowds_out(tenant, tenant, num_wanted))
        ):
            if not spare:
                return None
            victims.append(spare.popleft())
            num_wanted -= freeing.add(victims[-1].lease)
        return victims

    def _line(self, tenancy: Tenancy) -> list[Running]:
        """Its sequences in the order in which they give way to another tenant's."""
        line, oldest = tenancy.victims(), tenancy.oldest()
        seniorities = (each.oldest().sequence.seniority for each in self.places.heaviest_first())
        is_long = 2 * oldest.lease.num_locked > self._pool.num_usable
        if is_long or any(each < oldest.sequence.seniority for each in seniorities):
            line.append(oldest)
        return line

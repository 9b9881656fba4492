"""How tenants divide one kind of room for pins."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

from ....fairness.shares import Shares

Holder = TypeVar("Holder")
TenantId = str | None  # None: no tenant with a key, so it has no share


def is_due(shares: Shares[TenantId], tenant: TenantId, amount: int, shortage: int) -> bool:
    """Whether `tenant` may take `amount` more, of which `shortage` is not free.

    It may if the others hold that much beyond what it would then hold itself.
    """
    level, shortage = shares[tenant] + amount, shortage - shares[None]
    for other in shares.heaviest_first():
        if shortage <= 0 or shares[other] <= level:
            break
        if other not in (tenant, None):
            shortage -= shares[other] - level
    return tenant is not None and shortage <= 0


class Room(Generic[Holder]):
    """The shares of the pool or the disk, with the pins that hold them."""

    def __init__(self) -> None:
        self.shares: Shares[TenantId] = Shares()
        self._holders: dict[TenantId, OrderedDict[Holder, None]] = {}

    def enter(self, tenant: TenantId, holder: Holder, amount: int) -> None:
        self._holders.setdefault(tenant, OrderedDict())[holder] = None
        self.shares.add(tenant, amount)

    def leave(self, tenant: TenantId, holder: Holder, amount: int) -> None:
        del self._holders[tenant][holder]
        if not self._holders[tenant]:
            del self._holders[tenant]
        self.shares.add(tenant, -amount)

    def touch(self, tenant: TenantId, holder: Holder) -> None:
        self._holders[tenant].move_to_end(holder)

    def stalest(self, tenant: TenantId) -> Holder | None:
        return next(iter(self._holders.get(tenant, ())), None)

    def newest(self, tenant: TenantId) -> Holder | None:
        return next(reversed(self._holders.get(tenant, OrderedDict())), None)

    def lenders(self, taker: TenantId, amount: int) -> Iterator[TenantId]:
        """Who gives way for `taker` to take `amount` more, each time that it is asked."""
        while True:
            others = (each for each in self.shares.heaviest_first() if each != taker)
            heaviest = next(others, None)
            if self.shares[None]:
                yield None
            elif self.shares[heaviest] > self.shares[taker] + amount:
                yield heaviest
            else:
                return

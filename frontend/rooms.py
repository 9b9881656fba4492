"""What open requests hold of the frontend's resources, by tenant, and how it is taken back."""

from collections.abc import Callable

from ..fairness.shares import Shares
from .errors import ApiError


class Holder:
    """One open request. `stop` has its work cancelled, after which it answers with `error`."""

    def __init__(self, tenant: str, stop: Callable[[], object]) -> None:
        self.tenant = tenant
        self.error: ApiError | None = None
        self.rooms: list[Room] = []
        self._stop: Callable[[], object] | None = stop

    @property
    def has_left(self) -> bool:
        return self._stop is None

    def evict(self, error: ApiError) -> None:
        """Its room is free at once, though its work ends only in the event loop's next turn."""
        if self._stop:
            self.error = error.copy()
            self._stop()
            self.leave()

    def leave(self) -> None:
        self._stop = None
        while self.rooms:
            self.rooms.pop().remove(self)


class Room:
    """The accounts of one resource. Its owner sets the limit, and chooses who is evicted."""

    def __init__(self) -> None:
        self.shares: Shares[str] = Shares()
        self._held: dict[str, dict[Holder, int]] = {}

    def __getitem__(self, holder: Holder) -> int:
        return self.holders(holder.tenant).get(holder, 0)

    def holders(self, tenant: str) -> dict[Holder, int]:
        """With what each holds, the oldest first."""
        return self._held.get(tenant, {})

    def add(self, holder: Holder, amount: int) -> None:
        """A negative amount gives room back."""
        if holder.has_left:
            return
        own = self._held.setdefault(holder.tenant, {})
        if holder not in own:
            holder.rooms.append(self)
        own[holder] = own.get(holder, 0) + amount
        self.shares.add(holder.tenant, amount)

    def remove(self, holder: Holder) -> None:
        own = self._held[holder.tenant]
        self.shares.add(holder.tenant, -own.pop(holder))
        if not own:
            del self._held[holder.tenant]

"""One tenant's sequences, and the order in which they give way to each other."""

from collections import deque
from operator import attrgetter

from ...ipc.sequences import SequenceId
from ..cache.owner import Owner
from ..cache.prefix_cache import PrefixCache
from .sequence import Running, Sequence
from .waiting import WaitingQueue


class Tenancy:
    """Users' names and priorities are compared here and nowhere else in admission."""

    def __init__(self, tenant: str, cache: PrefixCache) -> None:
        self.tenant = tenant
        self.waiting = WaitingQueue()
        self.running: dict[SequenceId, Running] = {}
        self.num_running: dict[str, int] = {}  # by user
        self._shares = cache.pool.shares

    @property
    def num_pages(self) -> int:
        """Those that are in use."""
        return self._shares.num_in_use(self.tenant)

    def enter(self, running: Running) -> None:
        self.running[running.sequence.id] = running
        user = running.sequence.user
        self.num_running[user] = self.num_running.get(user, 0) + 1

    def leave(self, running: Running) -> None:
        user = running.sequence.user
        del self.running[running.sequence.id]
        self.num_running[user] -= 1
        if not self.num_running[user]:
            del self.num_running[user]
        self.waiting.resume(user)

    def heaviest_user(self) -> str | None:
        weights = self._weights()
        return max(weights, key=weights.__getitem__, default=None)

    def victims(self, user: str | None = None) -> list[Running]:
        """All but its oldest (of `user`'s): worst priority, then heaviest user, then newest."""
        weights = self._weights()
        newest_first = sorted(self.running.values(), key=attrgetter("sequence.seniority"))[:0:-1]
        return sorted(
            (running for running in newest_first if user in (None, running.sequence.user)),
            key=lambda r: (-r.sequence.priority, -weights.get(r.sequence.user, -1)),
        )

    def oldest(self) -> Running:
        return min(self.running.values(), key=attrgetter("sequence.seniority"))

    def spare_for(self, sequence: Sequence) -> deque[Running]:
        """The victims whose priority is no better than its own, leaving each user one sequence."""
        num_left, spare = self.num_running.copy(), deque[Running]()
        for running in self.victims() if len(num_left) < len(self.running) else ():
            other = running.sequence
            if other.priority >= sequence.priority and num_left[other.user] > 1:
                num_left[other.user] -= 1
                spare.append(running)
        return spare

    def _weights(self) -> dict[str, int]:
        """The pages in use of each user who has several sequences running."""
        return {
            user: self._shares.num_in_use_by(Owner(self.tenant, user))
            for user, count in self.num_running.items()
            if count > 1
        }

"""The one budget for the memory that open requests take, in all processes together."""

from dataclasses import dataclass

from ..errors import ApiError
from ..limits import MAX_REQUEST_BYTES, SMALL_REQUEST_BYTES
from ..rooms import Holder, Room

SHARE_FOR_LARGE = 7 / 8  # the rest is for small requests, so that large ones cannot lock them out


class MemoryBudget:
    """When it is used up, the tenant that holds most loses its largest request."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.max_request_bytes = min(MAX_REQUEST_BYTES, int(SHARE_FOR_LARGE * max_bytes))
        self.room = Room()

    def check_size(self, num_bytes: int) -> None:
        """Raises a 400 if no request may hold that much."""
        if num_bytes > self.max_request_bytes:
            message = (
                f"This request and its reply need at least {num_bytes} bytes of memory, and the "
                f"most for one request is {self.max_request_bytes}. Ask for fewer prompts, "
                "choices, tokens or logprobs, or stream the reply and read it as it comes."
            )
            raise ApiError(400, message, code="request_too_large")

    def take(self, holder: Holder, num_bytes: int, is_running: bool = False) -> None:
        """Raises a 400 or a 429. Only a running request can evict one of its own tenant's."""
        room, shares = self.room, self.room.shares
        size = room[holder] + num_bytes
        self.check_size(size)
        limit = self.max_bytes * (1 if size <= SMALL_REQUEST_BYTES else SHARE_FOR_LARGE)
        limit = max(limit, shares.total)  # past it, room can only change hands
        by_size: dict[str, list[Holder]] = {}
        while shares.total + num_bytes > limit and not holder.has_left:
            heavier = shares.who_gives_way(holder.tenant, num_bytes)
            if heavier is None and not is_running:
                raise self._used_up()
            tenant = holder.tenant if heavier is None else heavier
            if tenant not in by_size:
                by_size[tenant] = sorted(room.holders(tenant), key=room.__getitem__)
            largest = by_size[tenant].pop() if by_size[tenant] else holder
            if heavier is None and room[largest] <= size:
                raise self._used_up()
            largest.evict(self._used_up())
        room.add(holder, num_bytes)

    def _used_up(self) -> ApiError:
        problem = f"its {self.max_bytes} bytes of memory for open requests are in use"
        return ApiError.busy(429, problem, "queue_full")


@dataclass(slots=True)
class Account:
    """One request's part of the budget."""

    budget: MemoryBudget
    holder: Holder

    def take(self, num_bytes: int) -> None:
        self.budget.take(self.holder, num_bytes)

    def check_room_for(self, num_bytes: int) -> None:
        """Raises a 400 if it could never take that much more."""
        self.budget.check_size(self.budget.room[self.holder] + num_bytes)

    def adjust(self, num_bytes: int) -> None:
        """For a request that is running, which is evicted if there is no room for it to grow."""
        try:
            self.budget.take(self.holder, num_bytes, is_running=True)
        except ApiError as error:
            self.holder.evict(error)

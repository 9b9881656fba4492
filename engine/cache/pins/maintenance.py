"""Background work on pins: they expire, and return to the pool or the disk once there is room."""

from contextlib import suppress

from ....fairness.turns import FairQueue
from ...tasks import TaskLoop, wait
from ..tiers.disk.tier import DiskTier
from .placer import CallRefusedError, PinPlacer
from .registry import PinnedPrefix, PinRegistry
from .room import TenantId

SECONDS_BETWEEN_CHECKS = 30.0  # of the pins' files


class PinMaintenance:
    def __init__(
        self, placer: PinPlacer, pins: PinRegistry, disk: DiskTier | None, tasks: TaskLoop
    ) -> None:
        self._placer, self._pins, self._disk = placer, pins, disk
        self._tasks = tasks
        self._is_refilling = self._is_checking = False
        self._check_at: float | None = None
        if disk:
            disk.on_pin_damaged = pins.note_unwritten

    @property
    def has_work(self) -> bool:
        # Ahead of the system prompt, a pin that begins with it would take pages of its own for it.
        must_wait = self._is_refilling or self._placer.is_preparing or self._pins.displaced
        return self._pins.needs_refill and not must_wait

    @property
    def next_due(self) -> float | None:
        """When `poll` has work though nothing has happened."""
        times = self._pins.next_expiry, self._check_at
        return min((time for time in times if time is not None), default=None)

    def poll(self, now: float) -> None:
        """Called between steps."""
        pins = self._pins
        while pin := pins.expired(now):
            self._placer.remove(pin)
            self._tasks.spawn(self._erase(pin))
        if not (self._disk and (pins.by_name or self._disk.has_unerased)):
            self._check_at = None
        elif self._check_at is None or self._check_at <= now:
            if self._check_at is not None and not self._is_checking:
                self._is_checking = True
                self._tasks.spawn(self._check(self._disk))
            self._check_at = now + SECONDS_BETWEEN_CHECKS
        if self.has_work:
            self._is_refilling = True
            self._tasks.spawn(self._refill(pins.may_be_unwritten))
            pins.needs_refill = pins.may_be_unwritten = False

    async def _erase(self, pin: PinnedPrefix) -> None:
        with suppress(OSError):
            await self._placer.erase(pin)

    async def _check(self, disk: DiskTier) -> None:
        await disk.retry()
        await self._placer.check(list(self._pins.by_name.values()))
        self._is_checking = False

    async def _refill(self, also_on_disk: bool) -> None:
        """One pin at a time, so that requests are not crowded out, and tenants in turns."""
        pins = self._pins
        queue: FairQueue[TenantId, PinnedPrefix] = FairQueue()
        for pin in pins.by_name.values():
            lacks_disk = self._disk and (pin.is_record_stale or not pin.on_disk)
            if (also_on_disk and lacks_disk) or not (pin.lease or pin.tenant is None):
                queue.add(pin.tenant, pin)
        pins.lacks_disk_room &= not also_on_disk
        while queue:
            _, pin = queue.pop(len(queue.peek()[1].record.tokens))
            await wait(self._tasks.next_turn())
            if pins.displaced:  # this starts afresh when the room returns
                pins.may_be_unwritten |= also_on_disk
                break
            if also_on_disk and (pin.is_record_stale or not pin.recorded):
                await self._placer.record(pin)
            if not pins.is_listed(pin) or pin.tenant is None:
                continue
            can_be_stored = also_on_disk and not pin.stored and self._placer.may_store(pin)
            if can_be_stored or (not pin.lease and pins.may_return(pin)):
                with suppress(CallRefusedError):  # the context may have shrunk since it was pinned
                    await self._placer.refill(pin)
        self._is_refilling = False

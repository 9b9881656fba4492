"""Background work on pins: they expire, and return to the pool or the disk once there is room."""

from contextlib import suppress

from ...tasks import TaskLoop, wait
from ..tiers.disk.tier import DiskTier
from .placer import CallRefusedError, PinPlacer
from .registry import PinnedPrefix, PinRegistry


class PinMaintenance:
    def __init__(
        self, placer: PinPlacer, pins: PinRegistry, disk: DiskTier | None, tasks: TaskLoop
    ) -> None:
        self._placer, self._pins, self._disk = placer, pins, disk
        self._tasks = tasks
        self._is_refilling = False
        if disk:
            disk.on_pin_damaged = pins.note_unwritten

    @property
    def has_work(self) -> bool:
        # Ahead of the system prompt, a pin that begins with it would take pages of its own for it.
        must_wait = self._is_refilling or self._placer.is_preparing or self._pins.displaced
        return self._pins.needs_refill and not must_wait

    def poll(self, now: float) -> None:
        """Called between steps."""
        pins = self._pins
        while pin := pins.expired(now):
            self._placer.unpin(pin)
        if self.has_work:
            self._is_refilling = True
            self._tasks.spawn(self._refill(pins.may_be_unwritten))
            pins.needs_refill = pins.may_be_unwritten = False

    async def _refill(self, also_on_disk: bool) -> None:
        """One pin at a time, so that requests are not crowded out."""
        pins = self._pins
        for pin in list(pins.by_name.values()):
            if not (pin.lease and (pin.stored or not self._disk)):
                await wait(self._tasks.next_turn())
            if pins.displaced:  # this starts afresh when the room returns
                pins.may_be_unwritten |= also_on_disk
                break
            if also_on_disk and not pin.on_disk:
                await self._placer.record(pin)
            can_be_stored = also_on_disk and self._can_be_stored(pin)
            if pins.is_listed(pin) and (can_be_stored or (not pin.lease and pins.may_fit(pin))):
                with suppress(CallRefusedError):  # the context may have shrunk since it was pinned
                    await self._placer.refill(pin)
        self._is_refilling = False

    def _can_be_stored(self, pin: PinnedPrefix) -> bool:
        if self._disk is None or pin.stored:
            return False
        return self._disk.has_room_to_pin(pin.record.namespace, pin.record.tokens)

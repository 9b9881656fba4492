"""Puts the KV of pins into the pool and onto the disk."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Literal

from ...tasks import wait
from ..keys import SYSTEM
from ..lease import ComputedPrefix, Lease
from ..owner import Owner
from ..prefix_cache import PrefixCache
from ..tier import BlockMatch
from ..tiers.disk.records import PinRecord
from ..tiers.disk.tier import DiskTier
from .registry import PinnedPrefix, PinRegistry

log = logging.getLogger(__name__)

# Equal pins take no more pages, so the share alone would not bound them.
MAX_PINS = 10_000
MAX_PINNED_TOKENS = 10_000_000

# Runs a prefix as a sequence: (namespace, tokens, owner, imported KV).
Compute = Callable[[str, list[int], Owner, list[BlockMatch]], Future[ComputedPrefix]]


class CallRefusedError(Exception):
    """Becomes the `CallRefused` that answers a call."""

    def __init__(
        self, reason: Literal["invalid", "not_found", "no_room", "failed"], message: str
    ) -> None:
        super().__init__(message)
        self.reason = reason


class PinPlacer:
    def __init__(
        self, cache: PrefixCache, pins: PinRegistry, disk: DiskTier | None, compute: Compute
    ) -> None:
        self._cache, self._pins, self._disk = cache, pins, disk
        self._compute = compute
        self.is_preparing = False

    async def prepare(self, system_prompt: list[int], records: list[PinRecord]) -> None:
        """Take up the pins of earlier processes, and compute the system prompt."""
        self.is_preparing = True
        disk = self._disk
        found = disk.pin_found(SYSTEM, system_prompt) if disk else []
        recorded = {record.file_name: record for record in (disk.take_records() if disk else [])}
        for name, record in (recorded | {each.file_name: each for each in records}).items():
            blocks = disk.pin_found(record.namespace, record.tokens) if disk else []
            is_recorded = recorded.get(name) == record
            self._pins.add(PinnedPrefix(record, blocks=blocks, recorded=is_recorded))
        if system_prompt:
            lease, _ = await self.compute(SYSTEM, system_prompt, Owner(), [])
            self._cache.set_system_prompt(lease)
            if disk and not await disk.pin(lease, system_prompt):
                log.warning("WARNING: the system prompt could not be stored in the cache folder")
        if disk:
            disk.unpin(found)
            self._fit_disk(disk)
        self.is_preparing = False
        self._pins.note_unwritten()

    async def compute(
        self, namespace: str, tokens: list[int], owner: Owner, imported: list[BlockMatch]
    ) -> tuple[Lease, int]:
        """An inserted lease for the caller to unlock, and how many of its tokens were cached."""
        while True:
            lease, num_cached, error = await wait(self._compute(namespace, tokens, owner, imported))
            if error:
                raise CallRefusedError("invalid" if imported else "failed", error)
            if lease:
                self._cache.insert(lease, with_partial_page=True)
                return lease, num_cached

    async def pin(self, pin: PinnedPrefix, owner: Owner, imported: list[BlockMatch]) -> int:
        """Returns how many of its tokens were cached."""
        record, pins, disk = pin.record, self._pins, self._disk
        old = pins.with_same_name(pin)
        if len(pins.by_name) >= MAX_PINS and not old:
            raise CallRefusedError("no_room", f"there are {MAX_PINS} pins, which is the limit")
        num_more = len(record.tokens) - (len(old.record.tokens) if old else 0)
        if pins.num_tokens + num_more > MAX_PINNED_TOKENS:
            raise CallRefusedError(
                "no_room", f"all pins together may have {MAX_PINNED_TOKENS} tokens"
            )
        if not (
            pins.may_fit(pin) or (disk and disk.has_room_to_pin(record.namespace, record.tokens))
        ):
            raise self._no_room(pin)
        lease, num_cached = await self.compute(record.namespace, record.tokens, owner, imported)
        if disk:
            pin.blocks = await disk.pin(lease, record.tokens)
        if not pins.hold(pin, lease) and not pin.blocks:
            raise self._no_room(pin)
        if old := pins.with_same_name(pin):
            self._remove(old)
        pins.add(pin)
        await self.record(pin)
        return num_cached

    def unpin(self, pin: PinnedPrefix) -> Future[None] | None:
        """Returns the erasing of its record, if it has one."""
        self._remove(pin)
        return self._disk.erase(pin.record) if self._disk else None

    async def save_cache(self) -> bool:
        """Before shutdown. Pins go first, as their files may have been lost or never written."""
        if (disk := self._disk) is None:
            return True
        pins = list(self._pins.by_name.values())
        await disk.check([block for pin in pins for block in pin.blocks])
        for pin in pins:
            if pin.lease and not pin.stored:
                with suppress(CallRefusedError):
                    await self.refill(pin)
            await self.record(pin)
        saved = await disk.save_cache(self._cache.spills)
        return saved and all(pin.recorded for pin in self._pins.by_name.values())

    async def refill(self, pin: PinnedPrefix) -> None:
        """Put its KV into the pool and onto the disk, where either lacks it and has room."""
        pins, disk, record = self._pins, self._disk, pin.record
        lease, _ = await self.compute(record.namespace, record.tokens, Owner(), [])
        if disk and not pin.stored:
            blocks = await disk.pin(lease, record.tokens)
            if pins.is_listed(pin):
                blocks, pin.blocks = pin.blocks, blocks
            disk.unpin(blocks)
        if pins.is_listed(pin) and not pin.lease:
            pins.hold(pin, lease)
        else:
            self._cache.unlock(lease)

    async def record(self, pin: PinnedPrefix) -> None:
        if self._disk and self._pins.is_listed(pin):
            pin.recorded = await self._disk.record(pin.record)

    def _fit_disk(self, disk: DiskTier) -> None:
        """The limit may have been lowered. The newest pins lose their KV, but stay pinned."""
        for pin in reversed(self._pins.by_name.values()):
            if disk.index.num_pinned_bytes > disk.index.max_bytes:
                log.warning(
                    "WARNING: --cache-disk-gb leaves no room for the pin %r", pin.record.name
                )
                disk.unpin(pin.blocks)
                pin.blocks = []

    def _remove(self, pin: PinnedPrefix) -> None:
        self._pins.remove(pin)
        if self._disk:
            self._disk.unpin(pin.blocks)
            pin.blocks = []

    def _no_room(self, pin: PinnedPrefix) -> CallRefusedError:
        size = self._cache.pool.page_size
        message = (
            f"no room to pin {len(pin.record.tokens)} tokens: pins may hold half of the KV pool, "
            f"which is {self._pins.max_pages * size} tokens, and hold {self._pins.num_pages * size}"
        )
        if self._disk is None:
            advice = "unpin a prompt, or start the server with --cache-dir or more --num-tokens"
        elif self._disk.has_room_to_pin(pin.record.namespace, pin.record.tokens):
            advice = "the cache folder could not be written"
        else:
            index = self._disk.index
            advice = (
                f"on disk they hold {index.num_pinned_bytes} of {index.max_bytes} bytes; "
                "unpin a prompt, or raise --cache-disk-gb"
            )
        return CallRefusedError("no_room", f"{message}; {advice}")

"""The disk tier: keeps the index true to the cache folder, from the scheduler's thread."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from .....ipc.storage import SECONDS_OF_REST, DiskHungError, FileThreads
from ....step import PageId
from ....tasks import TaskLoop, wait
from ...keys import TOKEN_BYTES, pack
from ...lease import Lease
from ...saver import DroppedError, Save, Saver
from ...tier import BLOCK_TOKENS, BlockMatch, Spill
from .folder import CacheFolder, reason_of, warn_unusable
from .index import DiskBlock, DiskIndex, split, tenant_mark
from .kvfile import UnusableError
from .records import PinRecord

log = logging.getLogger(__name__)

HEADER_BYTES = 1024  # more than a block's file has beside its tokens and KV
SECONDS_BETWEEN_WARNINGS = 60.0
SECONDS_BEFORE_RETRY = 10.0  # from a failed write to the successful one that has pins tried again
SECONDS_BETWEEN_MEASURES = 5.0
VOLUME_SHARE = 0.8  # of the space within reach; the rest is left for pins, exports and others


@dataclass(frozen=True)
class DiskOptions:
    folder: CacheFolder
    max_bytes: int
    block_tokens: int = BLOCK_TOKENS  # a multiple of the page size, at most `SPAN_TOKENS`
    # One writer, so that what is done to a file is done in order.
    writer: Executor = field(default_factory=lambda: FileThreads(1, "writing to --cache-dir"))
    readers: Executor = field(default_factory=lambda: FileThreads(2, "reading --cache-dir"))


class DiskTier:
    """A `KvTier` that outlives the process, so it also keeps pins and their records."""

    def __init__(self, disk: DiskOptions, tasks: TaskLoop, saver: Saver) -> None:
        self.block_tokens = disk.block_tokens
        self.index = DiskIndex(disk.max_bytes)
        self.on_pin_damaged: Callable[[], None] = lambda: None
        self._disk, self._folder = disk, disk.folder
        self._tasks, self._saver = tasks, saver
        # Read now: once requests come, another replica may be changing them.
        self._records = disk.folder.read_records()
        self._writes: dict[DiskBlock, Future[None]] = {}  # of the pending blocks
        self._quiet_until = self._measured_until = 0.0
        self._failed_at: float | None = None
        self._has_hung = False  # a write, since `retry` last found the disk answering
        self._unread_until = 0.0
        self._unerased: dict[str, Callable[[], None]] = {}  # what deletes each file, by its name
        for block in self._folder.scan():
            self.index.add(block)
        self._set_target(self._folder.free_bytes())

    def take_records(self) -> list[PinRecord]:
        """The pin records that earlier processes left. A second call returns none."""
        records, self._records = self._records, []
        return records

    def can_keep(self, num_tokens: int) -> bool:
        num_bytes = num_tokens * self._folder.identity.token_bytes
        # The other half is for whoever evicts them.
        return self._failed_at is None and 2 * num_bytes <= self.index.target_bytes

    def store(self, spill: Spill) -> None:
        wanted = self._block_of(spill)
        if block := self.index.covering(wanted):
            self._touch([block])
        else:
            self._write(wanted, spill.pages, time.time_ns())
        if time.monotonic() >= self._measured_until:
            self._measured_until = time.monotonic() + SECONDS_BETWEEN_MEASURES
            self._tasks.spawn(self._measure_volume())

    def find(
        self, namespace: str, tenant: str, tokens: list[int], position: int
    ) -> list[BlockMatch]:
        if time.monotonic() < self._unread_until:
            return []
        found = []
        for wanted in split(namespace, pack(tokens), self.block_tokens, position):
            block, count = self.index.closest(wanted)
            if block and block.start + count > position:
                self.index.hand_over(block, tenant_mark(tenant))
                found.append((block, block.start + count))
        self._touch([block for block, _ in reversed(found)])  # a prefix loses its end first
        return [BlockMatch(block, end, partial(self._read, block)) for block, end in found]

    def has_room_to_pin(self, namespace: str, tokens: list[int]) -> bool:
        return self.num_bytes_to_pin(namespace, tokens) <= self.num_unpinned_bytes

    @property
    def num_unpinned_bytes(self) -> int:
        return self.index.max_bytes - self.index.num_pinned_bytes

    def num_bytes_kept_from(self, tenant: str) -> int:
        """Of those that are not pinned, what lies within the other tenants' shares."""
        return self.index.num_kept_from(tenant_mark(tenant), time.time_ns())

    def num_bytes_to_pin(self, namespace: str, tokens: list[int]) -> int:
        """Beyond those that are pinned already."""
        num_bytes = 0
        for wanted in split(namespace, pack(tokens), self.block_tokens):
            block = self.index.covering(wanted)
            if not (block and block.num_pins):
                num_bytes += block.num_bytes if block else self._size_of(wanted)
        return num_bytes

    def pin_found(self, namespace: str, tokens: list[int]) -> list[DiskBlock]:
        """Pin the blocks of `tokens`. Any that is missing is returned in the state "gone"."""
        blocks = []
        for wanted in split(namespace, pack(tokens), self.block_tokens):
            wanted.state = "gone"
            blocks.append(self.index.covering(wanted) or wanted)
            self.index.pin(blocks[-1], 1)
        return blocks

    async def pin(self, lease: Lease, tokens: list[int]) -> list[DiskBlock]:
        """Put the lease's KV on disk for good. Returns the pinned blocks, or none if it cannot."""
        namespace = lease.namespace
        if not self.has_room_to_pin(namespace, tokens):
            return []
        await self._flush()  # evicted blocks may yet be dropped, and take up room until then
        await self._measure_volume()
        blocks = self.pin_found(namespace, tokens)
        await self.check(blocks)
        for number, wanted in enumerate(split(namespace, pack(tokens), self.block_tokens)):
            if blocks[number].state == "gone":
                wanted.tenant = tenant_mark(lease.owner.tenant)
                pages = lease.pages(wanted.start, wanted.start + wanted.num_tokens)
                twin = self.index.covering(wanted)  # another pin may have come meanwhile
                if twin or self._write(wanted, pages, time.time_ns(), to_pin=True):
                    blocks[number] = twin or wanted
                    self.index.pin(blocks[number], 1)
        await self._flush()
        stored = all(block.state == "stored" for block in blocks)
        if stored and await self._attempt(self._disk.writer.submit(self._folder.sync, blocks)):
            return blocks
        self.unpin(blocks)
        return []

    async def check(self, blocks: list[DiskBlock]) -> None:
        """Mark as gone those whose files have been deleted by someone else."""
        stored = [block for block in blocks if block.state == "stored"]
        with suppress(DiskHungError):
            for block in await wait(self._disk.readers.submit(self._folder.missing, stored)):
                self._lose(block)

    async def missing_records(self, records: list[PinRecord]) -> set[str]:
        """The names of the files that someone else has deleted."""
        with suppress(DiskHungError):
            return await wait(self._disk.readers.submit(self._folder.missing_records, records))
        return set()

    async def retry(self) -> None:
        """Make up for what a disk that hung, or could not be written, has left undone."""
        with suppress(OSError):
            await wait(self._disk.writer.submit(self._folder.free_bytes))
            if self._has_hung:
                self._has_hung = False
                self.on_pin_damaged()
            await self._erase(dict(self._unerased))

    def unpin(self, blocks: list[DiskBlock]) -> None:
        for block in reversed(blocks):
            self.index.pin(block, -1)
        self._trim()

    async def keep_records(self) -> None:
        self._folder.keeps_records = True
        with suppress(OSError):
            await self._erase({"left": self._folder.delete_left_records})

    async def record(self, record: PinRecord) -> bool:
        self._unerased.pop(record.file_name, None)
        return await self._attempt(self._disk.writer.submit(self._folder.write_record, record))

    async def erase_record(self, record: PinRecord) -> None:
        """This and `erase_tokens` raise `OSError`, and then leave the work to `retry`."""
        await self._erase({record.file_name: partial(self._folder.delete_record, record)})

    async def erase_tokens(
        self, namespace: str, tokens: list[int], num_kept: Callable[[], int]
    ) -> None:
        """Delete the blocks that hold `tokens`, other than the first so many that pins still need.

        A shorter pin that had made do with one of them is written again.
        """
        await self._flush()
        end, files = num_kept(), {}
        if end == len(tokens):
            return
        for wanted in split(namespace, pack(tokens), self.block_tokens, end):
            for block in self.index.alike(wanted):
                if block.state == "stored" and block.start + block.num_tokens > end:
                    files[block.file_name] = partial(self._folder.delete, block)
                    self.index.remove(block)
                    if block.num_pins:
                        self.on_pin_damaged()
        await self._erase(files)

    async def _erase(self, files: Mapping[str, Callable[[], None]]) -> None:
        self._unerased |= files
        deletions = {name: self._disk.writer.submit(delete) for name, delete in files.items()}
        for name, deletion in deletions.items():
            await wait(deletion)
            if self._unerased.get(name) is files[name]:
                del self._unerased[name]

    async def save_cache(self, list_spills: Callable[[], Iterable[Spill]]) -> bool:
        """The most valuable go first, since time or room may run out. False if a write failed."""
        self._failed_at = None
        await self._measure_volume()
        spills = [(self._block_of(spill), spill.pages) for spill in list_spills()]
        self._touch([block for wanted, _ in spills if (block := self.index.covering(wanted))])
        now = time.time_ns()
        for age, (wanted, pages) in enumerate(reversed(spills)):
            if not self.index.covering(wanted):
                self._write(wanted, pages, now - age)
        await self._flush()
        await self._attempt(self._disk.writer.submit(lambda: None))  # for the deletions
        return self._failed_at is None

    @property
    def has_unerased(self) -> bool:
        return bool(self._unerased)

    def _trim(self) -> None:
        while block := self.index.victim(time.time_ns()):
            self._delete(block)

    def _block_of(self, spill: Spill) -> DiskBlock:
        (block,) = split(spill.namespace, spill.key, self.block_tokens, spill.start)
        block.tenant, block.owner = tenant_mark(spill.tenant), spill.owner
        return block

    async def _measure_volume(self) -> None:
        with suppress(DiskHungError):
            self._set_target(await wait(self._disk.writer.submit(self._folder.free_bytes)))
        self._trim()

    def _set_target(self, num_free_bytes: int) -> None:
        num_stored = self.index.num_bytes - sum(block.num_bytes for block in self._writes)
        within_reach = int(VOLUME_SHARE * (num_stored + num_free_bytes))
        self.index.target_bytes = min(self.index.max_bytes, within_reach)

    def _write(
        self, block: DiskBlock, pages: list[PageId], used_at: int, to_pin: bool = False
    ) -> bool:
        block.num_bytes, block.used_at = self._size_of(block), used_at
        if not self.index.has_room(block, to_pin):
            return False
        self.index.add(block)
        self._trim()
        self._unerased.pop(block.file_name, None)
        write = partial(self._folder.write, block)
        saving = self._saver.save(Save(pages, block.num_tokens, self._disk.writer, write))
        self._writes[block] = self._tasks.spawn(self._finish_write(block, saving))
        return True

    async def _finish_write(self, block: DiskBlock, saving: Future[None]) -> None:
        if await self._attempt(saving):
            self.index.mark_stored(block)
            if shorter := self.index.superseded(block):
                self._delete(shorter)
            if self._failed_at and time.monotonic() - self._failed_at >= SECONDS_BEFORE_RETRY:
                self._failed_at = None
                self.on_pin_damaged()
        else:
            self.index.remove(block)
        del self._writes[block]

    async def _attempt(self, writing: Future[None]) -> bool:
        try:
            await wait(writing)
        except (DroppedError, UnusableError):
            return False
        except OSError as error:
            self._failed_at = time.monotonic()
            self._has_hung |= isinstance(error, DiskHungError)
            if time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + SECONDS_BETWEEN_WARNINGS
                log.warning(
                    "WARNING: cannot write to the cache folder %s: %s. Requests are still served.",
                    self._folder.path,
                    reason_of(error),
                )
            return False
        return True

    async def _flush(self) -> None:
        for write in list(self._writes.values()):
            await wait(write)

    async def _read(self, block: DiskBlock) -> bytes:
        try:
            return await wait(self._disk.readers.submit(self._folder.read, block))
        except (OSError, UnusableError) as error:
            if isinstance(error, DiskHungError):  # so that no more blocks are lost to it
                self._unread_until = time.monotonic() + SECONDS_OF_REST
            if block.state != "gone":  # or it was we who deleted it
                warn_unusable(self._folder.path / block.file_name, error)
                self._lose(block)
            return b""

    def _lose(self, block: DiskBlock) -> None:
        if block.state != "gone":
            self._delete(block)
            if block.num_pins:
                self.on_pin_damaged()

    def _touch(self, blocks: list[DiskBlock]) -> None:
        for moment, block in enumerate(blocks, time.time_ns()):
            self.index.touch(block, moment)
        if blocks:
            self._disk.writer.submit(self._folder.touch, blocks)

    def _delete(self, block: DiskBlock) -> None:
        self.index.remove(block)
        self._disk.writer.submit(self._folder.delete, block)

    def _size_of(self, block: DiskBlock) -> int:
        return HEADER_BYTES + block.num_tokens * (TOKEN_BYTES + self._folder.identity.token_bytes)

"""Moves a whole prefix between the pool and one KV file, for export and import."""

from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from .....ipc.storage import create
from ....tasks import wait
from ...keys import pack
from ...lease import Lease
from ...saver import Save, Saver
from ...tier import BlockMatch, KvBlock
from .identity import KvIdentity
from .kvfile import SPAN_TOKENS, KvFile, KvWriter, OtherModelError, UnusableError


class KvTransfer:
    """Both directions raise `OSError` and `UnusableError`."""

    def __init__(self, identity: KvIdentity, saver: Saver, thread: Executor) -> None:
        self._identity = identity
        self._saver = saver
        self._thread = thread

    async def export(self, lease: Lease, tokens: list[int], path: Path) -> None:
        file = await wait(self._thread.submit(create, path))
        try:
            writer = await wait(self._thread.submit(KvWriter, file, self._identity, pack(tokens)))
            # One at a time, so that the disk tier's saves get their turns.
            for start in range(0, len(tokens), SPAN_TOKENS):
                end = min(start + SPAN_TOKENS, len(tokens))
                save = Save(lease.pages(start, end), end - start, self._thread, writer.append)
                await wait(self._saver.save(save))
        finally:
            closing: Future[None] = self._thread.submit(file.close)
        await wait(closing)

    async def open(self, path: Path) -> tuple[list[int], list[BlockMatch]]:
        """Check a whole file. Returns its tokens, and the blocks from which to load their KV.

        There are no blocks if an earlier release wrote the file while it misread this model.
        """
        file, has_right_kv = await wait(self._thread.submit(self._open, path))
        if file.start:
            raise UnusableError(f"it is not a whole prefix: it starts at token {file.start}")
        if not has_right_kv:
            return file.tokens, []
        await wait(self._thread.submit(file.verify))
        blocks = []
        for start in range(0, file.num_tokens, SPAN_TOKENS):
            block, end = KvBlock(start, "stored"), min(start + SPAN_TOKENS, file.num_tokens)
            read = partial(self._read, file, block)
            blocks.append(BlockMatch(block, end, read, is_imported=True))
        return file.tokens, blocks

    def _open(self, path: Path) -> tuple[KvFile, bool]:
        try:
            return KvFile(path, self._identity), True
        except OtherModelError:
            if former := self._identity.former:
                with suppress(OtherModelError):
                    return KvFile(path, former), False
            raise

    async def _read(self, file: KvFile, block: KvBlock) -> bytes:
        try:
            return await wait(self._thread.submit(file.read, block.start // SPAN_TOKENS))
        except (OSError, UnusableError):
            block.state = "gone"
            return b""

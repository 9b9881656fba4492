"""Moves a whole prefix between the pool and one KV file, for export and import."""

from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from ....tasks import wait
from ...lease import PageTable
from ...tree import TOKEN_BYTES, pack
from ..saver import Save, Saver
from .index import Block, Piece
from .kvfile import SPAN_TOKENS, KvFile, KvWriter, OtherModelError, UnusableError
from .model import KvModel


class Transfer:
    """Both directions raise `OSError` and `UnusableError`."""

    def __init__(self, model: KvModel, saver: Saver, thread: Executor) -> None:
        self._model = model
        self._saver = saver
        self._thread = thread

    async def export(self, table: PageTable, tokens: list[int], path: Path) -> None:
        size = table.pool.page_size
        file = await wait(self._thread.submit(lambda: path.open("wb")))
        try:
            writer = await wait(self._thread.submit(KvWriter, file, self._model, pack(tokens)))
            # One at a time, so that the disk tier's saves get their turns.
            for start in range(0, len(tokens), SPAN_TOKENS):
                end = min(start + SPAN_TOKENS, len(tokens))
                pages = [node.page for node in table.nodes[start // size : -(-end // size)]]
                await wait(self._saver.save(Save(pages, end - start, self._thread, writer.append)))
        finally:
            closing: Future[None] = self._thread.submit(file.close)
        await wait(closing)

    async def open(self, path: Path) -> tuple[list[int], list[Piece]]:
        """Check a whole file. Returns its tokens, and the pieces from which to load their KV.

        There are no pieces if an earlier release wrote the file while it misread this model.
        """
        file, has_right_kv = await wait(self._thread.submit(self._open, path))
        if file.start:
            raise UnusableError(f"it is not a whole prefix: it starts at token {file.start}")
        if not has_right_kv:
            return file.tokens, []
        await wait(self._thread.submit(file.verify))
        pieces = []
        for start in range(0, file.num_tokens, SPAN_TOKENS):
            key = file.key[start * TOKEN_BYTES : (start + SPAN_TOKENS) * TOKEN_BYTES]
            block = Block("", start, key, state="stored")
            pieces.append(Piece(block, start + block.num_tokens, partial(self._read, file, block)))
        return file.tokens, pieces

    def _open(self, path: Path) -> tuple[KvFile, bool]:
        try:
            return KvFile(path, self._model), True
        except OtherModelError:
            if former := self._model.former:
                with suppress(OtherModelError):
                    return KvFile(path, former), False
            raise

    async def _read(self, file: KvFile, block: Block) -> bytes:
        try:
            return await wait(self._thread.submit(file.read, block.start // SPAN_TOKENS))
        except (OSError, UnusableError):
            block.state = "gone"
            return b""

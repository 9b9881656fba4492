"""Copies KV from files into the pages of waiting sequences, a bounded amount in each step."""

from collections import deque
from concurrent.futures import Future
from itertools import islice, takewhile

from ...step import StepPlan
from ...tasks import Tasks
from ..lease import PageTable
from .disk.index import Block, Piece
from .disk.kvfile import SPAN_TOKENS
from .disk.tier import DiskTier
from .saver import STEP_BYTES, Saver

READ_AHEAD_BYTES = 96 << 20
MAX_READS = 16
MIN_TOKENS_WORTH_A_READ = 16


class Loader:
    def __init__(self, token_bytes: int, tasks: Tasks, saver: Saver, disk: DiskTier | None) -> None:
        self._token_bytes = token_bytes
        self._tasks = tasks
        self._saver = saver
        self._disk = disk
        self._max_reads = min(max(READ_AHEAD_BYTES // (SPAN_TOKENS * token_bytes), 2), MAX_READS)
        self._reads: dict[Block, Future[bytes]] = {}  # one serves all who wait for its block
        self.num_restored_tokens = 0

    def find(self, table: PageTable, imported: list[Piece]) -> list[Piece]:
        """What a sequence that was just admitted should read rather than compute."""
        if imported or self._disk is None:
            return imported
        position = table.num_in_pool()
        if table.num_reusable - position < MIN_TOKENS_WORTH_A_READ:
            return []
        pieces = self._disk.find(table.root.namespace, table.tokens[: table.num_reusable], position)
        gain = sum(piece.end - max(piece.block.start, position) for piece in pieces)
        return pieces if gain >= MIN_TOKENS_WORTH_A_READ else []

    def plan(self, plan: StepPlan, loads: list[tuple[PageTable, deque[Piece]]]) -> set[PageTable]:
        """Load what has been read, and read on. Returns the tables that must wait for more."""
        if not loads and not self._reads:
            return set()
        parts: list[bytes | memoryview] = []
        for table, pieces in loads:
            while (piece := _next_piece(table, pieces)) and self._load(plan, table, piece, parts):
                pass
        plan.loaded = b"".join(parts)
        waiting = {table: pieces for table, pieces in loads if _next_piece(table, pieces)}
        self._read_ahead(list(waiting.values()))
        return set(waiting)

    def _load(
        self, plan: StepPlan, table: PageTable, piece: Piece, parts: list[bytes | memoryview]
    ) -> bool:
        size, token_bytes = table.pool.page_size, self._token_bytes
        read, first = self._reads.get(piece.block), table.num_computed // size
        room = max(STEP_BYTES // (size * token_bytes), 1) - len(plan.page_loads)
        # Loads overwrite evicted pages, so they keep to the pace at which those are written.
        if not (read and read.done() and room) or self._saver.congested:
            return False
        if table.nodes[first].page in plan.page_loads:  # by another, who had less of it
            return False
        end = min(piece.end, (first + room) * size, table.num_reusable)
        begin, stop = ((at - piece.block.start) * token_bytes for at in (first * size, end))
        parts += memoryview(read.result())[begin:stop], bytes(-end % size * token_bytes)
        plan.page_loads += [node.page for node in table.nodes[first : -(-end // size)]]
        if piece.block.prefix:  # an imported file is not the disk tier
            self.num_restored_tokens += end - table.num_computed
        table.fill(end, None)
        return True

    def _read_ahead(self, queues: list[deque[Piece]]) -> None:
        """Everyone's next block comes before anyone's second, so a long prefix delays no other."""
        windows = [
            list(takewhile(lambda piece: piece.block.state == "stored", islice(pieces, MAX_READS)))
            for pieces in queues
        ]
        reads: dict[Block, Future[bytes]] = {}
        for depth in range(MAX_READS):
            for block, _, read in (window[depth] for window in windows if depth < len(window)):
                if block not in reads and len(reads) < self._max_reads:
                    reads[block] = self._reads.get(block) or self._tasks.spawn(read())
        self._reads = reads


def _next_piece(table: PageTable, pieces: deque[Piece]) -> Piece | None:
    """The piece that holds the table's next token. Without one, that token is computed."""
    table.catch_up()
    position = table.num_computed
    while pieces and (
        min(pieces[0].end, table.num_reusable) <= position or pieces[0].block.state == "gone"
    ):
        pieces.popleft()
    return pieces[0] if pieces and pieces[0].block.start <= position else None

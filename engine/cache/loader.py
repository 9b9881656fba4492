"""Copies KV from a tier or a file into the pool, a bounded amount in each step."""

from collections import deque
from concurrent.futures import Future
from itertools import islice, takewhile

from ..step import StepPlan
from ..tasks import TaskLoop
from .lease import Lease
from .saver import STEP_BYTES, Saver
from .tier import BLOCK_TOKENS, BlockMatch, KvBlock, KvTier

READ_AHEAD_BYTES = 96 << 20
MAX_READS = 16
MIN_TOKENS_WORTH_A_READ = 16


class Loader:
    def __init__(
        self, token_bytes: int, tasks: TaskLoop, saver: Saver, tier: KvTier | None
    ) -> None:
        self._token_bytes = token_bytes
        self._tasks = tasks
        self._saver = saver
        self._tier = tier
        self._max_reads = min(max(READ_AHEAD_BYTES // (BLOCK_TOKENS * token_bytes), 2), MAX_READS)
        self._reads: dict[KvBlock, Future[bytes]] = {}  # one serves all who wait for its block
        self.num_restored_tokens = 0

    def find(self, lease: Lease, imported: list[BlockMatch]) -> list[BlockMatch]:
        """What a sequence that was just admitted should read rather than compute."""
        if imported or self._tier is None:
            return imported
        position = lease.num_in_pool()
        if lease.num_reusable - position < MIN_TOKENS_WORTH_A_READ:
            return []
        tokens = lease.tokens[: lease.num_reusable]
        matches = self._tier.find(lease.namespace, lease.owner.tenant, tokens, position)
        gain = sum(match.end - max(match.block.start, position) for match in matches)
        return matches if gain >= MIN_TOKENS_WORTH_A_READ else []

    def plan(self, plan: StepPlan, loads: list[tuple[Lease, deque[BlockMatch]]]) -> set[Lease]:
        """Load what has been read, and read on. Returns the leases that must wait for more."""
        if not loads and not self._reads:
            return set()
        parts: list[bytes | memoryview] = []
        for lease, matches in loads:
            while (match := _next_match(lease, matches)) and self._load(plan, lease, match, parts):
                pass
        plan.loaded = b"".join(parts)
        waiting = {lease: matches for lease, matches in loads if _next_match(lease, matches)}
        self._read_ahead(list(waiting.values()))
        return set(waiting)

    def _load(
        self, plan: StepPlan, lease: Lease, match: BlockMatch, parts: list[bytes | memoryview]
    ) -> bool:
        size, token_bytes = lease.pool.page_size, self._token_bytes
        read, start = self._reads.get(match.block), lease.num_computed // size * size
        room = max(STEP_BYTES // (size * token_bytes), 1) - len(plan.page_loads)
        # Loads overwrite evicted pages, so they keep to the pace at which those are written.
        if not (read and read.done() and room) or self._saver.congested:
            return False
        if lease.pages(start, start + 1)[0] in plan.page_loads:  # for another sequence
            return False
        end = min(match.end, start + room * size, lease.num_reusable)
        begin, stop = ((at - match.block.start) * token_bytes for at in (start, end))
        parts += memoryview(read.result())[begin:stop], bytes(-end % size * token_bytes)
        plan.page_loads += lease.pages(start, end)
        if not match.is_imported:
            self.num_restored_tokens += end - lease.num_computed
        lease.fill(end, None)
        return True

    def _read_ahead(self, queues: list[deque[BlockMatch]]) -> None:
        """Everyone's next block comes before anyone's second, so a long prefix delays no other."""
        windows = [
            list(takewhile(lambda match: match.block.state == "stored", islice(matches, MAX_READS)))
            for matches in queues
        ]
        reads: dict[KvBlock, Future[bytes]] = {}
        for depth in range(MAX_READS):
            for block, _, read, _ in (window[depth] for window in windows if depth < len(window)):
                if block not in reads and len(reads) < self._max_reads:
                    reads[block] = self._reads.get(block) or self._tasks.spawn(read())
        self._reads = reads


def _next_match(lease: Lease, matches: deque[BlockMatch]) -> BlockMatch | None:
    """The match that holds the lease's next token. Without one, that token is computed."""
    lease.catch_up()
    position = lease.num_computed
    while matches and (
        min(matches[0].end, lease.num_reusable) <= position or matches[0].block.state == "gone"
    ):
        matches.popleft()
    return matches[0] if matches and matches[0].block.start <= position else None

"""The scheduler's record of one `Generate`."""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ipc.sampling import Logprobs, Sampling
from ...ipc.sequences import Generate, SequenceId
from ..cache.lease import PageTable
from ..cache.tiers.disk.index import Piece
from ..cache.tree import Root
from ..speculation.ngram import Guess, Lookup
from ..step import Slot
from .grammar import Matcher


class Computed(NamedTuple):
    """How a sequence that the engine ran for itself has ended."""

    table: PageTable | None  # now the receiver's to release; None if preempted at the last moment
    num_cached_tokens: int
    error: str | None


class Sequence:
    """One stream of tokens, from its arrival to its `Finished`."""

    __slots__ = (
        "finished",
        "id",
        "imported",
        "lookup",
        "matcher",
        "max_length",
        "max_stored",
        "namespace",
        "num_prefilled",
        "num_prompt_tokens",
        "outcome",
        "priority",
        "prompt_logprobs",
        "reads_cache",
        "root",
        "sampling",
        "seniority",
        "tokens",
        "user",
    )

    def __init__(self, request: Generate, namespace: str) -> None:
        self.id: SequenceId = request.id
        self.sampling: Sampling = request.sampling
        self.tokens = request.prompt + request.output  # as far as steps have ended
        self.num_prompt_tokens = len(request.prompt)
        self.max_length = len(request.prompt) + request.max_tokens
        self.num_prefilled = 0  # tokens that its own chunks computed
        self.prompt_logprobs: list[Logprobs] = []
        self.finished = False
        self.lookup = Lookup(self.tokens)
        self.matcher: Matcher | None = None  # in step with `tokens`, whatever is preempted

        self.user, self.priority = request.user, request.priority
        self.seniority = 0  # from 1, in the order of first admissions: the lower, the older
        self.namespace = namespace
        self.reads_cache = request.cache.read
        max_stored = request.cache.max_stored_tokens
        self.max_stored = self.max_length if max_stored is None else max_stored
        self.root: Root | None = None  # under which it ran last
        # For one that the engine runs for itself, which sends no output:
        self.outcome: Future[Computed] | None = None
        self.imported: list[Piece] = []

    @property
    def num_cached_tokens(self) -> int:
        return max(0, self.num_prompt_tokens - self.num_prefilled)

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > self.num_prompt_tokens

    @property
    def scores_prompt(self) -> bool:
        return self.sampling.prompt_logprobs is not None and not self.has_output

    @property
    def num_reusable(self) -> int:
        """Leading tokens whose logits are not needed, so that their KV may come from the cache."""
        if not self.reads_cache:
            return 0
        return len(self.prompt_logprobs) if self.scores_prompt else len(self.tokens) - 1

    def guess(self, least_chance: float) -> list[Guess]:
        """At its next tokens, short of the last that it may have: nothing is drawn after that."""
        guesses = self.lookup.guess(least_chance)[: self.max_length - len(self.tokens) - 1]
        if guesses and self.matcher:
            del guesses[self.matcher.count_allowed([guess.token for guess in guesses]) :]
        return guesses


@dataclass(slots=True, eq=False)
class Running:
    """A sequence while it holds a slot and pages. Preemption throws this away."""

    sequence: Sequence
    slot: Slot
    table: PageTable
    started: bool = False  # the runner has had its `Admission`
    decoding: bool = False  # its last chunk is planned
    pieces: deque[Piece] = field(default_factory=deque)  # still to be read from files

    @property
    def num_pending(self) -> int:
        return len(self.sequence.tokens) - self.table.num_computed

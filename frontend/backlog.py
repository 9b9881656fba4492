"""Which held sequence is sent next, so that one that crashes workers is singled out.

After one crash all go on together. Those that meet a second without progress are suspects, and
each is tried with a replica to itself. One that crashes it twice there is the culprit.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from ..ipc.sequences import Generate
from .errors import ApiError
from .sequence import OpenSequence

SUSPECT_STRIKES = 2
MAX_STRIKES = 4

# A step that crashes reports nothing, so any sequence in the queue may have been in it. After a
# crash only this many of those are queued at a time, and a second one leaves few suspects.
MAX_UNTRIED = 16

REFUSAL_SECONDS = 600.0


class Backlog:
    """Sequences that no scheduler has. New ones wait behind those that were interrupted."""

    def __init__(self) -> None:
        self._line: OrderedDict[OpenSequence, None] = OrderedDict()
        self._suspects: OrderedDict[OpenSequence, None] = OrderedDict()
        self._untried: set[OpenSequence] = set()  # taken, and perhaps still in a queue

    def __len__(self) -> int:
        return len(self._line) + len(self._suspects)

    def __iter__(self) -> Iterator[OpenSequence]:
        return iter([*self._suspects, *self._line])

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    def add(self, sequence: OpenSequence) -> None:
        self._line[sequence] = None

    def take_back(self, sequences: Iterable[OpenSequence]) -> None:
        for sequence in sequences:
            self._untried.discard(sequence)
            (self._suspects if is_suspect(sequence) else self._line)[sequence] = None
        self._line = OrderedDict.fromkeys(sorted(self._line, key=_place))
        by_strikes = sorted(self._suspects, key=lambda each: (-each.num_strikes, _place(each)))
        self._suspects = OrderedDict.fromkeys(by_strikes)

    def discard(self, sequence: OpenSequence) -> None:
        """It has ended, here or in a scheduler."""
        self._line.pop(sequence, None)
        self._suspects.pop(sequence, None)
        self._untried.discard(sequence)

    def pop_suspect(self) -> OpenSequence:
        return self._suspects.popitem(last=False)[0]

    def pop(self) -> OpenSequence | None:
        """The next that may share a replica with others, if it may go now."""
        sequence = next(iter(self._line), None)
        if sequence is None:
            return None
        if sequence.num_strikes and _is_queued(sequence):
            self._untried = set(filter(_is_queued, self._untried))
            if len(self._untried) >= MAX_UNTRIED:
                return None
            self._untried.add(sequence)
        del self._line[sequence]
        return sequence


class Culprits:
    """Clients send a failed request again, which must not cost another round of crashes."""

    def __init__(self) -> None:
        self._until: dict[int, float] = {}

    def add(self, request: Generate, now: float) -> None:
        self._until[_fingerprint(request)] = now + REFUSAL_SECONDS

    def has(self, request: Generate, now: float) -> bool:
        if not self._until:
            return False
        self._until = {key: until for key, until in self._until.items() if until > now}
        return _fingerprint(request) in self._until


def is_suspect(sequence: OpenSequence) -> bool:
    return sequence.num_strikes >= SUSPECT_STRIKES


def culprit_error() -> ApiError:
    message = (
        f"A worker crashed {MAX_STRIKES} times in a row while it ran this prompt, also with no "
        f"other request beside it. The prompt is refused for {REFUSAL_SECONDS / 60:.0f} minutes; "
        "the server's log says how the worker ended."
    )
    return ApiError(500, message, code="worker_crashed")


def _is_queued(sequence: OpenSequence) -> bool:
    return sequence.timeline.launched_at is None


def _place(sequence: OpenSequence) -> tuple[bool, int, int]:
    return _is_queued(sequence), sequence.request.priority, sequence.request.id


def _fingerprint(request: Generate) -> int:
    scores_prompt = request.sampling.prompt_logprobs is not None
    return hash((request.cache.namespace, request.grammar, scores_prompt, *request.prompt))

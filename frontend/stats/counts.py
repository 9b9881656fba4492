"""The numbers that the tracker keeps."""

from bisect import bisect_left
from collections import Counter, deque
from dataclasses import dataclass, field

from ...ipc.memory import ExpertCounts
from ...ipc.sequences import ReplicaStatus

WINDOW_SECONDS = 5.0


def _bounds(mantissas: tuple[float, ...], exponents: range) -> list[float]:
    return [float(f"{mantissa}e{exponent}") for exponent in exponents for mantissa in mantissas]


SECONDS = _bounds((1, 1.5, 2, 3, 5, 7.5), range(-3, 3))  # 1 ms to 750 s
TOKENS = _bounds((1, 2, 5), range(6))  # 1 to 500,000

# Each replica has these, under vLLM's names for them.
HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to a choice's first token.",
    "inter_token_latency_seconds": "Between two tokens of a choice.",
    "request_time_per_output_token_seconds": "A choice's mean time between tokens.",
    "e2e_request_latency_seconds": "From a request's arrival to a choice's end.",
    "request_queue_time_seconds": "From queueing a choice to its first step.",
    "request_prefill_time_seconds": "From a choice's first step to its first token.",
    "request_decode_time_seconds": "From a choice's first token to its last.",
    "request_inference_time_seconds": "From a choice's first step to its last token.",
    "request_prompt_tokens": "The length of a choice's prompt.",
    "request_generation_tokens": "The length of a choice's output.",
    "iteration_tokens_total": "Tokens computed in one step.",
}


class Histogram:
    """Counts values by bucket, for prometheus-client to render.

    That library's own histogram takes locks, and one value a call. With 256 streams it would add
    1.3 microseconds to the 9.6 of CPU time that a token costs the frontend.
    """

    def __init__(self, bounds: list[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # not cumulative; the last is for all beyond
        self.sum = 0.0

    def add(self, value: float, count: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += count
        self.sum += value * count


def _new_histograms() -> dict[str, Histogram]:
    return {name: Histogram(SECONDS if "seconds" in name else TOKENS) for name in HISTOGRAMS}


@dataclass(slots=True)
class ReplicaCounts:
    status: ReplicaStatus
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    completion_tokens: int = 0
    drafts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    replays: int = 0  # sequences that it was sent after another worker had them
    # Of `status`, summed over the replica's restarts:
    preemptions: int = 0
    prefilled_tokens: int = 0
    host_restored_tokens: int = 0
    restored_tokens: int = 0
    recomputed_tokens: int = 0
    experts: ExpertCounts = field(default_factory=ExpertCounts)
    finish_reasons: Counter[str] = field(default_factory=Counter)  # of its sequences
    histograms: dict[str, Histogram] = field(default_factory=_new_histograms)

    @property
    def pool(self) -> dict[str, int]:
        """The KV pool's tokens, by their use."""
        uses = "running", "pinned", "cached", "free"
        return {use: getattr(self.status, f"{use}_tokens") for use in uses}

    def update(self, status: ReplicaStatus) -> int:
        """Returns the tokens that were prefilled since the status before."""
        last = self.status
        if status.started_at > last.started_at:
            last = ReplicaStatus(replica=status.replica)
        num_prefilled = status.num_prefilled_tokens - last.num_prefilled_tokens
        self.prefilled_tokens += num_prefilled
        self.preemptions += status.num_preemptions - last.num_preemptions
        self.host_restored_tokens += status.num_host_restored_tokens - last.num_host_restored_tokens
        self.restored_tokens += status.num_restored_tokens - last.num_restored_tokens
        self.recomputed_tokens += status.num_recomputed_tokens - last.num_recomputed_tokens
        self.experts += status.experts - last.experts
        self.status = status
        return num_prefilled


@dataclass(slots=True)
class RequestCounts:
    """Counts whole requests, whose choices may run on several replicas. The names are public."""

    active: int = 0
    completed: int = 0
    failed: int = 0
    aborted: int = 0
    prefilled: int = 0  # those that `prefill_seconds_total` and `queue_seconds_total` sum over
    queue_seconds_total: float = 0.0
    prefill_seconds_total: float = 0.0
    decode_seconds_total: float = 0.0
    decode_tokens_total: int = 0


class Rate:
    """Tokens a second, over the last `WINDOW_SECONDS`."""

    def __init__(self) -> None:
        self._counts: deque[tuple[float, int]] = deque()

    def add(self, count: int, now: float) -> None:
        if count:
            self._counts.append((now, count))
            while self._counts[0][0] <= now - WINDOW_SECONDS:
                self._counts.popleft()

    def per_second(self, now: float) -> float:
        return sum(n for time, n in self._counts if time > now - WINDOW_SECONDS) / WINDOW_SECONDS

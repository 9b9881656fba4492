"""Times every request of every API, from the replies as the listen loop hears them."""

from collections import Counter, deque

from msgspec.structs import replace

from ...ipc.sequences import EngineInfo, FinishReason, ReplicaStatus, SequenceId
from ...ipc.text import StepText
from .counts import Rate, ReplicaCounts, RequestTotals
from .record import Outcome, Record, Timeline

NUM_RECENT = 512


class Tracker:
    """It counts tokens, not text, so what a stop string or a parser holds back shifts nothing."""

    def __init__(self, num_replicas: int) -> None:
        self.ready_at = 0.0
        self.totals = RequestTotals()
        self.replicas = [ReplicaCounts(ReplicaStatus(replica=i)) for i in range(num_replicas)]
        self.prefill_rate, self.decode_rate = Rate(), Rate()
        # Of the latest completed requests: seconds to the first reply, and to the last.
        self.recent: deque[tuple[float, float]] = deque(maxlen=NUM_RECENT)
        self.timelines: dict[SequenceId, Timeline] = {}  # those that have not ended
        self.waiting: set[Record] = set()  # in the queue, until a choice of theirs is launched
        self.num_held = 0  # sequences that wait for a scheduler to be sent to
        self.restarts: Counter[str] = Counter()  # by worker

    def on_ready(self, engine: EngineInfo, now: float) -> None:
        self.ready_at = now
        for number, replica in enumerate(self.replicas):
            if not replica.status.total_tokens:  # its first is still on its way
                free_tokens = engine.num_pages * engine.page_size
                replica.status = ReplicaStatus(replica=number, free_tokens=free_tokens)

    def on_restart(self, worker: str) -> None:
        self.restarts[worker] += 1

    def on_down(self, number: int) -> None:
        """The replica's scheduler is gone, with all that its pool held."""
        replica = self.replicas[number]
        replica.is_status_final = True
        replica.status = replace(
            replica.status,
            num_running=0,
            num_waiting=0,
            running_tokens=0,
            pinned_tokens=0,
            cached_tokens=0,
            free_tokens=replica.status.total_tokens,
        )

    def rename(self, timeline: Timeline, id: SequenceId) -> None:
        """Whatever else comes under its old id is dropped."""
        if self.timelines.pop(timeline.id, None):
            self.timelines[id] = timeline
        timeline.id, timeline.is_replayed = id, timeline.launched_at is not None

    def admit(self, record: Record, now: float) -> None:
        record.queued_at = now
        record.num_open = len(record.timelines)
        self.totals.active += 1
        self.timelines |= {timeline.id: timeline for timeline in record.timelines}

    def release(self, record: Record) -> None:
        """The request's handler has ended. Whatever else comes for it is dropped."""
        if record.num_open:
            self._close(record, "aborted" if record.error is None else "failed")

    def on_step(self, step: StepText, now: float) -> None:
        find = self.timelines.get
        for launched in step.launched:
            if (timeline := find(launched.id)) and not timeline.is_replayed:
                self.waiting.discard(timeline.record)
                timeline.launched_at = launched.time
                timeline.num_cached_tokens = launched.num_cached_tokens
        for started in step.prefilled:
            if timeline := find(started.id):
                self._on_started(timeline, started.num_cached_tokens)
        heard = Counter(filter(None, map(find, step.ids)))
        num_computed = self._on_tokens(heard, now) if heard else 0
        for id, num_drafted in step.drafted:
            if timeline := find(id):
                num_accepted = max(heard[timeline] - 1, 0)
                self._on_draft(timeline, num_drafted, num_accepted)
                num_computed += num_drafted - num_accepted
        for ended in step.finished:
            if timeline := find(ended.id):
                self._on_end(timeline, ended.reason, now)

        if step.status:
            replica = self.replicas[step.status.replica]
            num_prefilled = replica.update(step.status)
            self.prefill_rate.add(num_prefilled, now)
            num_computed += num_prefilled
        elif heard:
            replica = self.replicas[next(iter(heard)).replica]
        else:
            return
        if num_computed:
            replica.histograms.iteration_tokens_total.add(num_computed)

    def _on_started(self, timeline: Timeline, num_cached_tokens: int) -> None:
        if timeline.is_replayed:  # what it computed itself the first time was no hit
            num_cached_tokens = min(num_cached_tokens, timeline.num_cached_tokens)
        timeline.num_cached_tokens = num_cached_tokens
        if timeline.counts_prompt:
            replica = self.replicas[timeline.replica]
            replica.prompt_tokens += timeline.num_prompt_tokens
            replica.cached_prompt_tokens += num_cached_tokens

    def _on_tokens(self, counts: Counter[Timeline], now: float) -> int:
        """All from one replica. Returns how many are not a choice's first, which comes alone."""
        firsts, gaps, num_decoded, seconds = [], [], 0, 0.0
        for timeline, count in counts.items():
            timeline.num_tokens += count
            if timeline.first_at is None:
                firsts.append(timeline)
            else:
                gaps += [(now - timeline.last_at) / count] * count
                timeline.last_at = now
            record = timeline.record
            if record.first_at is not None:
                num_decoded += count
                seconds += now - record.last_at
                record.last_at = now
        for timeline in firsts:  # only now, so that no token of a first reply counts as decoded
            self._on_first(timeline, now)

        self.totals.decode_tokens_total += num_decoded
        self.totals.decode_seconds_total += seconds
        self.decode_rate.add(num_decoded, now)
        replica = self.replicas[next(iter(counts)).replica]
        replica.completion_tokens += counts.total()
        for gap, count in Counter(gaps).items():  # nearly all ran in the step before
            replica.histograms.inter_token_latency_seconds.add(gap, count)
        return len(gaps)

    def _on_draft(self, timeline: Timeline, num_drafted: int, num_accepted: int) -> None:
        timeline.num_drafted += num_drafted
        timeline.num_accepted += num_accepted
        replica = self.replicas[timeline.replica]
        replica.drafts += 1
        replica.drafted_tokens += num_drafted
        replica.accepted_tokens += num_accepted

    def _on_first(self, timeline: Timeline, now: float) -> None:
        record = timeline.record
        timeline.first_at = timeline.last_at = now
        histograms = self.replicas[timeline.replica].histograms
        histograms.time_to_first_token_seconds.add(now - record.arrived_at)
        if record.first_at is None:
            record.first_at = record.last_at = now
            launched_at = min(each.launched_at or now for each in record.timelines)
            record.queue_seconds = launched_at - record.queued_at
            self.totals.prefilled += 1
            self.totals.queue_seconds_total += record.queue_seconds
            self.totals.prefill_seconds_total += now - record.arrived_at

    def _on_end(self, timeline: Timeline, reason: FinishReason, now: float) -> None:
        record, replica = timeline.record, self.replicas[timeline.replica]
        replica.endings[reason] += 1
        del self.timelines[timeline.id]
        if reason not in ("stop", "length"):
            self._close(record, "failed")
            return
        if timeline.first_at is None:  # it asked for no tokens, so its end is its output
            self._on_first(timeline, now)
        self._observe(timeline, now)
        record.num_open -= 1
        if not record.num_open:
            first_at = record.first_at or now
            self.recent.append((first_at - record.arrived_at, now - record.arrived_at))
            self._close(record, "completed")

    def _observe(self, timeline: Timeline, now: float) -> None:
        record, histograms = timeline.record, self.replicas[timeline.replica].histograms
        launched_at, first_at = timeline.launched_at or now, timeline.first_at or now
        decode_seconds = timeline.last_at - first_at
        histograms.e2e_request_latency_seconds.add(now - record.arrived_at)
        histograms.request_queue_time_seconds.add(launched_at - record.queued_at)
        histograms.request_prefill_time_seconds.add(first_at - launched_at)
        histograms.request_decode_time_seconds.add(decode_seconds)
        histograms.request_inference_time_seconds.add(timeline.last_at - launched_at)
        histograms.request_prompt_tokens.add(timeline.num_prompt_tokens)
        histograms.request_generation_tokens.add(timeline.num_tokens)
        if timeline.num_tokens > 1:
            seconds_a_token = decode_seconds / (timeline.num_tokens - 1)
            histograms.request_time_per_output_token_seconds.add(seconds_a_token)

    def _close(self, record: Record, outcome: Outcome) -> None:
        for timeline in record.timelines:
            if self.timelines.pop(timeline.id, None):
                self.replicas[timeline.replica].endings["abort"] += 1
        record.num_open, record.outcome = 0, outcome
        self.waiting.discard(record)
        self.totals.active -= 1
        self.totals.completed += outcome == "completed"
        self.totals.failed += outcome == "failed"
        self.totals.aborted += outcome == "aborted"

"""Counts and times every request of every API, by observing the client."""

from collections import Counter, deque

from msgspec.structs import replace

from ...ipc.sequences import EngineInfo, FinishReason, ReplicaStatus, SequenceId
from ...ipc.text import StepText
from ..client.generation import Generation
from ..client.observer import Observer, SentSequences
from ..client.sequence import ClientSequence
from .counts import Rate, ReplicaCounts, RequestCounts

NUM_RECENT = 512


class Tracker(Observer):
    """It counts tokens, not text, so what a stop string or a parser holds back shifts nothing."""

    def __init__(self, num_replicas: int) -> None:
        self.ready_at = 0.0
        self.totals = RequestCounts()
        self.replicas = [ReplicaCounts(ReplicaStatus(replica=i)) for i in range(num_replicas)]
        self.prefill_rate, self.decode_rate = Rate(), Rate()
        # Of the latest completed requests: seconds to the first reply, and to the last.
        self.recent: deque[tuple[float, float]] = deque(maxlen=NUM_RECENT)
        self.num_held = 0
        self.num_restarts = 0
        # When each open sequence and request last had output, if it has had any.
        self._output_at: dict[ClientSequence | Generation, float] = {}

    def on_ready(self, engine: EngineInfo, now: float) -> None:
        self.ready_at = now
        for number, replica in enumerate(self.replicas):
            if not replica.status.total_tokens:  # its first is still on its way
                free_tokens = engine.pool_tokens
                replica.status = ReplicaStatus(replica=number, free_tokens=free_tokens)

    def on_restart(self) -> None:
        self.num_restarts += 1

    def on_held(self, count: int) -> None:
        self.num_held = count

    def on_replay(self, sequence: ClientSequence) -> None:
        self.replicas[sequence.replica].replays += 1

    def on_down(self, replica: int) -> None:
        counts = self.replicas[replica]
        counts.status = replace(
            counts.status,
            num_running=0,
            num_waiting=0,
            running_tokens=0,
            pinned_tokens=0,
            cached_tokens=0,
            num_snapshots=0,
            snapshot_tokens=0,
            free_tokens=counts.status.total_tokens,
        )

    def on_submit(self, generation: Generation) -> None:
        self.totals.active += 1

    def on_step(self, step: StepText, sent: SentSequences, now: float) -> None:
        for prefilled in step.prefilled:
            if (found := sent.get(prefilled.id)) and (sequence := found[0]).counts_prompt:
                self.replicas[sequence.replica].prompt_tokens += len(sequence.prompt)
                self.replicas[sequence.replica].cached_prompt_tokens += sequence.num_cached_tokens
        counts = Counter(filter(sent.__contains__, step.ids))
        if step.status:
            replica = self.replicas[step.status.replica]
            num_computed = replica.update(step.status)
            self.prefill_rate.add(num_computed, now)
        elif counts:
            replica, num_computed = self.replicas[sent[next(iter(counts))][0].replica], 0
        else:
            return
        if counts:
            num_computed += self._on_tokens(replica, counts, sent, now)
        for id, num_drafted in step.drafted:
            if id in sent:
                num_accepted = max(counts[id] - 1, 0)
                replica.drafts += 1
                replica.drafted_tokens += num_drafted
                replica.accepted_tokens += num_accepted
                num_computed += num_drafted - num_accepted
        if num_computed:
            replica.histograms["iteration_tokens_total"].add(num_computed)

    def on_finish(
        self, sequence: ClientSequence, generation: Generation, reason: FinishReason, now: float
    ) -> None:
        self.replicas[sequence.replica].finish_reasons[reason] += 1
        if reason in ("stop", "length"):
            if not sequence.output:  # it asked for no tokens, so its finish is its output
                self._on_first_output(sequence, generation, now)
            self._observe(sequence, generation, now)
        self._output_at.pop(sequence, None)

    def on_close(self, generation: Generation, now: float) -> None:
        self._output_at.pop(generation, None)
        self.totals.active -= 1
        self.totals.failed += generation.outcome == "failed"
        self.totals.aborted += generation.outcome == "aborted"
        if generation.outcome == "completed":
            self.totals.completed += 1
            arrived_at = generation.arrived_at
            self.recent.append(((generation.first_at or now) - arrived_at, now - arrived_at))

    def _on_tokens(
        self, replica: ReplicaCounts, counts: Counter[SequenceId], sent: SentSequences, now: float
    ) -> int:
        """Returns how many of the tokens are not a sequence's first, which comes alone."""
        output_at, firsts, gaps, num_decoded, seconds = self._output_at, [], [], 0, 0.0
        for id, count in counts.items():
            sequence, generation = sent[id]
            if sequence in output_at:
                gaps += [(now - output_at[sequence]) / count] * count
            else:
                firsts.append(id)
            output_at[sequence] = now
            if generation in output_at:
                num_decoded += count
                seconds += now - output_at[generation]
                output_at[generation] = now
        for id in firsts:  # only now, so that no token of a first reply counts as decoded
            self._on_first_output(*sent[id], now)

        self.totals.decode_tokens_total += num_decoded
        self.totals.decode_seconds_total += seconds
        self.decode_rate.add(num_decoded, now)
        replica.completion_tokens += counts.total()
        for gap, count in Counter(gaps).items():  # nearly all ran in the step before
            replica.histograms["inter_token_latency_seconds"].add(gap, count)
        return len(gaps)

    def _on_first_output(
        self, sequence: ClientSequence, generation: Generation, now: float
    ) -> None:
        seconds = now - generation.arrived_at
        self.replicas[sequence.replica].histograms["time_to_first_token_seconds"].add(seconds)
        if generation not in self._output_at:
            self._output_at[generation] = now
            self.totals.prefilled += 1
            self.totals.queue_seconds_total += generation.queue_seconds
            self.totals.prefill_seconds_total += seconds

    def _observe(self, sequence: ClientSequence, generation: Generation, now: float) -> None:
        histograms, num_tokens = self.replicas[sequence.replica].histograms, len(sequence.output)
        started_at, first_at = sequence.started_at or now, sequence.first_at or now
        decode_seconds = sequence.last_at - first_at
        histograms["e2e_request_latency_seconds"].add(now - generation.arrived_at)
        histograms["request_queue_time_seconds"].add(started_at - generation.queued_at)
        histograms["request_prefill_time_seconds"].add(first_at - started_at)
        histograms["request_decode_time_seconds"].add(decode_seconds)
        histograms["request_inference_time_seconds"].add(sequence.last_at - started_at)
        histograms["request_prompt_tokens"].add(len(sequence.prompt))
        histograms["request_generation_tokens"].add(num_tokens)
        if num_tokens > 1:
            mean_gap = decode_seconds / (num_tokens - 1)
            histograms["request_time_per_output_token_seconds"].add(mean_gap)

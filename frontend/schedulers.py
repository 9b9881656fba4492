"""Keeps track of the sequences that the schedulers are running for us."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..ipc.channels import Sender
from ..ipc.sequences import Abort, EngineInfo, Generate, SequenceId
from ..ipc.text import Ended, StepText
from .errors import ApiError
from .generation import Choice, Event, FinishReason, Generation, Progress
from .routing import Router
from .stats.record import Record, Timeline


@dataclass(slots=True)
class _Running:
    generation: Generation
    choice: int
    timeline: Timeline
    max_tokens: int
    num_processed: int = -1  # of the prompt, as last reported


class Schedulers:
    """Replies for a sequence that was aborted may still arrive, and are dropped."""

    def __init__(self, senders: list[Sender]) -> None:
        self._senders = senders
        self._running: dict[SequenceId, _Running] = {}
        self._loads = [0] * len(senders)  # each replica's share of `_running`

    def on_ready(self, engine: EngineInfo) -> None:
        self._context_length = engine.context_length
        num_pool_tokens = engine.num_pages * engine.page_size
        self._router = Router(len(self._senders), num_pool_tokens, engine.num_slots)

    def submit(self, sequences: list[Generate], record: Record, with_progress: bool) -> Generation:
        """Gives the record a timeline for each sequence."""
        choices = []
        for sequence in sequences:
            replica = self._router.route(sequence.prompt, self._loads, sequence.cache)
            self._senders[replica].send(sequence)
            self._loads[replica] += 1
            counts_prompt = sequence.sampling.choice == 0
            timeline = Timeline(record, sequence.id, replica, len(sequence.prompt), counts_prompt)
            record.timelines.append(timeline)
            choices.append(Choice(sequence.prompt, timeline, sequence.cache.max_stored_tokens))
        generation = Generation(record, choices, with_progress)
        for index, (sequence, timeline) in enumerate(zip(sequences, record.timelines, strict=True)):
            self._running[sequence.id] = _Running(generation, index, timeline, sequence.max_tokens)
        return generation

    def abort(self, ids: Iterable[SequenceId]) -> None:
        by_replica = defaultdict(list)
        for id in ids:
            if id in self._running:
                by_replica[self._forget(id)].append(id)
        for replica, its_ids in by_replica.items():
            self._senders[replica].send(Abort(its_ids))

    def fail_all(self, error: ApiError) -> None:
        for running in self._running.values():
            running.generation.fail(error)
        self.abort(list(self._running))

    def on_step(self, step: StepText, now: float) -> None:
        """After the tracker's, which brings the timelines up to date."""
        find = self._running.get
        for launched in step.launched:
            if running := find(launched.id):
                _report_progress(running, launched.num_cached_tokens, launched.time)
        for id, num_processed in step.progress:
            if running := find(id):
                _report_progress(running, num_processed, now)
        for started in step.started:
            if running := find(started.id):
                _report_progress(running, running.timeline.num_prompt_tokens, now)
                if running.timeline.counts_prompt:
                    running.generation.num_cached_tokens += started.num_cached_tokens
                if started.echo or started.logprobs:
                    running.generation.add(Event(running.choice, started.echo, started.logprobs))
        outputs = zip(step.ids, step.tokens, step.texts, strict=True)
        for index, (id, token, text) in enumerate(outputs):
            if running := find(id):
                logprobs = [step.logprobs[index]] if index in step.logprobs else None
                running.generation.add_token(running.choice, token, text, logprobs, now)
                if index in step.parts:
                    running.generation.add_parts(step.parts[index])
        for id, count in step.reasoned.items():
            if running := find(id):
                running.generation.choices[running.choice].num_reasoning_tokens = count
        for ended in step.ended:
            if running := find(ended.id):
                self._end(running, ended)

    def _end(self, running: _Running, ended: Ended) -> None:
        choice = running.generation.choices[running.choice]
        choice.stop_string = ended.stop_string
        if ended.reason == "stop":
            choice.ending = "end_token" if ended.stop_string is None else "stop_string"
            _add_last(running, ended, "tool_calls" if ended.has_calls else "stop")
        elif ended.stop_string is not None:  # it cut a format or a call short
            choice.ending = "stop_string"
            _add_last(running, ended, "length")
        elif ended.reason == "length":
            choice.ending = "limit"
            # The scheduler ends a sequence early if the pool has no more room for it.
            choice.is_context_full = (
                len(choice.output) < running.max_tokens
                or len(choice.prompt) + len(choice.output) >= self._context_length
            )
            _add_last(running, ended, "length")
        else:
            running.generation.fail(ApiError(500, f"Generation failed: {ended.error or 'aborted'}"))
        if ended.stop_string is None and ended.error is None:
            self._forget(ended.id)
        else:  # it may be the detokenizer that ended it, of which the scheduler knows nothing
            self.abort([ended.id])

    def _forget(self, id: SequenceId) -> int:
        """Returns the replica that had the sequence."""
        replica = self._running.pop(id).timeline.replica
        self._loads[replica] -= 1
        return replica


def _add_last(running: _Running, ended: Ended, reason: FinishReason) -> None:
    event = Event(running.choice, ended.text, None, reason)
    if ended.parts:
        event.set_parts(ended.parts)
    running.generation.add(event)


def _report_progress(running: _Running, num_processed: int, now: float) -> None:
    """It never goes back, even when a preempted prompt is computed again."""
    timeline = running.timeline
    is_wanted = running.generation.reports_progress and timeline.counts_prompt
    if is_wanted and num_processed > running.num_processed:
        running.num_processed = num_processed
        time_ms = round(1000 * (now - (timeline.launched_at or now)))
        total, cache = timeline.num_prompt_tokens, timeline.num_cached_tokens
        progress = Progress(total, cache, num_processed, time_ms)
        running.generation.add(Event(running.choice, "", progress=progress))

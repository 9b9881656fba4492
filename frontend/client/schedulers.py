"""Keeps track of the sequences that the schedulers are running for us, across their restarts."""

import itertools
import time
from collections import defaultdict
from dataclasses import dataclass

from ...ipc.channels import Sender
from ...ipc.sequences import Abort, EngineInfo, Generate, Report, SequenceId
from ...ipc.text import StepText
from ..errors import ApiError
from ..recovery.backlog import MAX_STRIKES, SUSPECT_STRIKES, Backlog, is_suspect
from ..recovery.culprits import Culprits, culprit_error
from ..stats.record import Record, Timeline
from ..stats.tracker import Tracker
from .generation import Choice, Generation
from .routing import Router
from .sequence import OpenSequence

# Enough to convict one suspect. When more trials fail with no token between, the worker is broken.
MAX_EXCUSED_CRASHES = MAX_STRIKES - SUSPECT_STRIKES


@dataclass(slots=True)
class _Replica:
    sender: Sender
    is_up: bool = True
    epoch: int = 0  # how often it has gone down
    # Only since a restart. Any other may have died with it, or has a cache to lose.
    takes_suspects: bool = False


class Schedulers:
    """A sequence is sent once under any one id. Replies for other ids are stale, and dropped."""

    def __init__(self, senders: list[Sender], tracker: Tracker) -> None:
        self.ids = itertools.count()  # for new sequences too
        self._replicas = [_Replica(sender) for sender in senders]
        self._tracker = tracker
        self._sent: dict[SequenceId, OpenSequence] = {}
        self._loads = [0] * len(senders)  # each replica's share of `_sent`
        self._trials: dict[int, OpenSequence] = {}  # the suspect that has each replica to itself
        self._backlog = Backlog()
        self._open: dict[Timeline, OpenSequence] = {}  # sent or in the backlog
        self._culprits = Culprits()
        self._has_detokenizer = True
        self._num_failed_trials = 0  # since the latest token

    def on_ready(self, engine: EngineInfo) -> None:
        self._context_length = engine.context_length
        num_pool_tokens = engine.num_pages * engine.page_size
        self._router = Router(len(self._replicas), num_pool_tokens, engine.num_slots)

    def num_open(self, replica: int) -> int:
        """The sequences that it has been sent, and owes an end."""
        return self._loads[replica]

    def submit(self, sequences: list[Generate], record: Record, with_progress: bool) -> Generation:
        """Gives the record a timeline for each sequence."""
        now = time.monotonic()
        if any(self._culprits.has(each, now) for each in sequences if not each.sampling.choice):
            raise culprit_error()
        choices = []
        for each in sequences:
            timeline = Timeline(record, each.id, 0, len(each.prompt), each.sampling.choice == 0)
            record.timelines.append(timeline)
            choices.append(Choice(each.prompt, timeline, each.cache.max_stored_tokens))
        generation = Generation(record, choices, with_progress)
        for index, (each, timeline) in enumerate(zip(sequences, record.timelines, strict=True)):
            self._open[timeline] = OpenSequence(each, generation, index, timeline)
            self._backlog.add(self._open[timeline])
        self._dispatch()
        return generation

    def cancel(self, generation: Generation) -> None:
        """Stop whatever of it is still running."""
        self._drop(self._open_of(generation))
        self._dispatch()

    def fail_all(self, error: ApiError) -> None:
        for sequence in self._open.values():
            sequence.generation.fail(error)
        self._drop(list(self._open.values()))
        self._dispatch()

    def suspend(self, number: int) -> bool:
        """The replica is gone, with its cache. Returns whether a suspect's trial excuses that."""
        replica = self._replicas[number]
        replica.is_up, replica.takes_suspects = False, True
        replica.epoch += 1
        self._tracker.on_down(number)
        self._router.forget(number)
        return self._interrupt([s for s in self._sent.values() if s.timeline.replica == number])

    def resume(self, number: int) -> None:
        self._replicas[number].is_up = True
        self._dispatch()

    def suspend_all(self) -> bool:
        """The detokenizer is gone, with what it had not passed on. Returns as `suspend` does."""
        self._has_detokenizer = False
        for replica in self._replicas:
            replica.takes_suspects = True
        return self._interrupt(list(self._sent.values()))

    def resume_all(self) -> None:
        """There is a new detokenizer."""
        self._has_detokenizer = True
        self._dispatch()
        for replica in self._replicas:
            if replica.is_up:
                replica.sender.send(Report())

    def on_step(self, step: StepText, now: float) -> None:
        """After the tracker's, which brings the timelines up to date."""
        find = self._sent.get
        for launched in step.launched:
            if (sequence := find(launched.id)) and not sequence.timeline.is_replayed:
                sequence.report_progress(launched.num_cached_tokens, launched.time)
        for id, num_processed in step.progress:
            if sequence := find(id):
                sequence.report_progress(num_processed, now)
        for started in step.prefilled:
            if sequence := find(started.id):
                sequence.start(started, now)
        outputs = zip(step.ids, step.tokens, step.texts, strict=True)
        for index, (id, token, text) in enumerate(outputs):
            if sequence := find(id):
                logprobs = [step.logprobs[index]] if index in step.logprobs else None
                sequence.generation.add_token(sequence.choice, token, text, logprobs, now)
                if index in step.parts:
                    sequence.generation.add_parts(step.parts[index])
        for id, count in step.reasoned.items():
            if sequence := find(id):
                sequence.generation.choices[sequence.choice].num_reasoning_tokens = count
        for ended in step.finished:
            if sequence := find(ended.id):
                sequence.end(ended, self._context_length)
                # The detokenizer ends some, of which the scheduler knows nothing.
                self._drop([sequence], aborts=bool(ended.stop_string or ended.error))
        if step.ids:
            self._num_failed_trials = 0
        if self._trials or self._tracker.num_held:
            self._dispatch()

    def _interrupt(self, sequences: list[OpenSequence]) -> bool:
        """Returns whether the crash is excused: it came of trying a suspect."""
        now = time.monotonic()
        was_trial = len(sequences) == 1 and sequences[0] in self._trials.values()
        self._num_failed_trials += was_trial
        for sequence in sequences:
            sequence.strike()
        self._take_back(sequences)
        if culprits := [each for each in sequences if each.num_strikes >= MAX_STRIKES]:
            for sequence in culprits:
                self._culprits.add(sequence.request, now)
            alike = [each for each in self._backlog if self._culprits.has(each.request, now)]
            for generation in {sequence.generation for sequence in alike}:
                generation.fail(culprit_error())
                self._drop(self._open_of(generation))
        self._dispatch()
        return was_trial and self._num_failed_trials <= MAX_EXCUSED_CRASHES

    def _open_of(self, generation: Generation) -> list[OpenSequence]:
        timelines = (choice.timeline for choice in generation.choices)
        return [self._open[timeline] for timeline in timelines if timeline in self._open]

    def _dispatch(self) -> None:
        """Send all that may go now."""
        backlog, trials = self._backlog, self._trials
        up = [i for i, each in enumerate(self._replicas) if each.is_up and self._has_detokenizer]
        for number in up:
            replica = self._replicas[number]
            replica.takes_suspects &= backlog.has_suspects
            if number in trials and not is_suspect(trials[number]):
                cleared = trials.pop(number)
                if replica.takes_suspects:
                    self._take_back([cleared])
            if replica.takes_suspects and not self._loads[number]:
                trials[number] = backlog.pop_suspect()
                self._send(trials[number], [number])
        usable = [number for number in up if number not in trials]
        while usable and (sequence := backlog.pop()):
            self._send(sequence, usable)
        self._tracker.num_held = len(backlog)

    def _send(self, sequence: OpenSequence, usable: list[int]) -> None:
        request, timeline = sequence.request, sequence.timeline
        number = self._router.route(request.prompt, self._loads, request.cache, usable)
        timeline.replica, replica = number, self._replicas[number]
        replica.sender.send(sequence.message(replica.epoch))
        self._sent[timeline.id] = sequence
        self._loads[number] += 1
        self._tracker.replicas[number].replays += sequence.was_sent
        sequence.was_sent = True

    def _take_back(self, sequences: list[OpenSequence]) -> None:
        self._withdraw(sequences, aborts=True)
        for sequence in sequences:
            self._tracker.rename(sequence.timeline, next(self.ids))
        self._backlog.take_back(sequences)

    def _drop(self, sequences: list[OpenSequence], aborts: bool = True) -> None:
        sent = []
        for sequence in sequences:
            del self._open[sequence.timeline]
            self._backlog.discard(sequence)
            if sequence.timeline.id in self._sent:
                sent.append(sequence)
        self._withdraw(sent, aborts)

    def _withdraw(self, sequences: list[OpenSequence], aborts: bool) -> None:
        by_replica = defaultdict(list)
        for sequence in sequences:
            id, number = sequence.timeline.id, sequence.timeline.replica
            del self._sent[id]
            self._loads[number] -= 1
            self._trials.pop(number, None)
            by_replica[number].append(id)
        for number, ids in by_replica.items():
            if aborts and self._replicas[number].is_up:
                self._replicas[number].sender.send(Abort(ids))

"""Keeps track of the sequences that the schedulers are running for us, across their restarts."""

import itertools
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from msgspec.structs import replace

from ...ipc.channels import Sender
from ...ipc.sequences import (
    Abort,
    EngineInfo,
    FinishReason,
    Generate,
    ReplicaStatus,
    ReportStatus,
    SequenceId,
    Sibling,
)
from ...ipc.text import FinishedText, StepText
from ..errors import ApiError
from ..recovery.backlog import Backlog
from ..recovery.blame import Blame
from ..recovery.culprits import CULPRIT_CRASHES, SUSPECT_CRASHES, Culprits, culprit_error
from .generation import Generation
from .observer import Observer
from .request import prompt_field
from .routing import Router
from .sequence import ClientSequence

# Routing reads the whole prompt, so up to this many of its choices go where the first one does.
CHOICES_A_ROUTE = 16


@dataclass(slots=True)
class _Replica:
    sender: Sender
    is_up: bool = True
    epoch: int = 0  # how often it has gone down
    # Only since a restart. Any other may have died with it, or has a cache to lose.
    takes_suspects: bool = False
    num_waiting: int = 0  # in its queue, as it last reported
    started_at: float = 0.0  # of the process that last reported
    is_status_final: bool = False  # that process is gone, though a report may still be on its way

    def accept(self, status: ReplicaStatus) -> bool:
        """Takes note of a status, and returns False if it is a dead process's."""
        if status.started_at > self.started_at:
            self.started_at, self.is_status_final = status.started_at, False
        elif status.started_at < self.started_at or self.is_status_final:
            return False
        self.num_waiting = status.num_waiting
        return True


class Schedulers:
    """A sequence is sent once under any one id. Output for other ids is stale, and dropped."""

    def __init__(
        self, senders: list[Sender], observers: list[Observer], blame: Blame | None = None
    ) -> None:
        self.ids = itertools.count()  # for new sequences too
        self.started: set[Generation] = set()  # past the queue, and not yet released
        self._replicas = [_Replica(sender) for sender in senders]
        self._observers = observers
        self._open: dict[ClientSequence, Generation] = {}  # sent or in the backlog
        self._sent: dict[SequenceId, tuple[ClientSequence, Generation]] = {}
        self.loads = [Counter[str]() for _ in senders]  # unfinished sequences, by tenant
        self._trials: dict[int, ClientSequence] = {}  # the suspect that has each replica to itself
        self._backlog: Backlog[ClientSequence] = Backlog()
        self._num_held = 0  # the backlog's length, which is dear to count at every step
        self._culprits = Culprits()
        self._has_detokenizer = True
        self._blame = blame or Blame()

    @property
    def num_waiting(self) -> int:
        """The sequences that are in the replicas' queues or in the backlog."""
        return sum(replica.num_waiting for replica in self._replicas) + self._num_held

    def on_ready(self, engine: EngineInfo, now: float) -> None:
        self._context_length = engine.context_length
        self._num_slots = engine.num_slots
        num_pool_tokens = engine.num_pages * engine.page_size
        self._router = Router(len(self._replicas), num_pool_tokens, engine.num_slots)
        for observer in self._observers:
            observer.on_ready(engine, now)

    def submit(self, generation: Generation) -> None:
        sequences, now = generation.sequences, time.monotonic()
        self._blame.check(sequences[0].message.tenant)
        if any(self._culprits.has(each.message, now) for each in sequences if each.counts_prompt):
            raise culprit_error()
        for sequence in sequences:
            self._open[sequence] = generation
            self._backlog.add(sequence)
        self._dispatch()
        for observer in self._observers:
            observer.on_submit(generation)

    def release(self, generation: Generation) -> None:
        """Its reader has left. Aborts whatever of it is still running."""
        self.started.discard(generation)
        self._close(generation, time.monotonic())
        self._dispatch()

    def fail_all(self, error: ApiError) -> None:
        for generation in dict.fromkeys(self._open.values()):
            self._fail(generation, error)
        self._dispatch()

    def suspend(self, number: int) -> bool:
        """The replica is gone, with its cache. Returns whether a suspect's trial excuses that."""
        replica = self._replicas[number]
        replica.is_up, replica.takes_suspects = False, True
        replica.num_waiting, replica.is_status_final = 0, True
        replica.epoch += 1
        self._router.forget(number)
        for observer in self._observers:
            observer.on_down(number)
        return self._interrupt([each for each, _ in self._sent.values() if each.replica == number])

    def resume(self, number: int, context_length: int) -> None:
        """The replica is back. Its pool, and so the context, may be smaller than before."""
        self._replicas[number].is_up, self._context_length = True, context_length
        self._finish_oversized(list(self._backlog))
        self._dispatch()

    def give_up(self) -> None:
        """A replica will not be back, so another must try the suspects that waited for it."""
        up = [number for number, replica in enumerate(self._replicas) if replica.is_up]
        if up and self._backlog.has_suspects and not self._trials:
            self._replicas[up[0]].takes_suspects = True
            self._take_back([each for each, _ in self._sent.values() if each.replica == up[0]])
            self._dispatch()

    def suspend_all(self) -> bool:
        """The detokenizer is gone, with what it had not passed on. Returns as `suspend` does."""
        self._has_detokenizer = False
        for replica in self._replicas:
            replica.takes_suspects = True
        return self._interrupt([each for each, _ in self._sent.values()])

    def resume_all(self) -> None:
        """There is a new detokenizer."""
        self._has_detokenizer = True
        self._dispatch()
        for replica in self._replicas:
            if replica.is_up:
                replica.sender.send(ReportStatus())

    def on_step(self, step: StepText, now: float) -> None:
        self._add_prompts(step, now)
        self._add_tokens(step, now)
        if step.status and not self._replicas[step.status.replica].accept(step.status):
            step.status = None
        for observer in self._observers:
            observer.on_step(step, self._sent, now)
        for finished in step.finished:
            if found := self._sent.get(finished.id):
                self._finish(*found, finished, now)
        if self._blame.witnesses:
            for sequence, _ in filter(None, map(self._sent.get, step.ids)):
                if not sequence.num_crashes:
                    self._blame.clear(sequence)
        if self._trials or self._num_held:
            self._dispatch()

    def _add_prompts(self, step: StepText, now: float) -> None:
        find = self._sent.get
        for started in step.started:
            if (found := find(started.id)) and not found[0].is_replayed:
                sequence, generation = found
                sequence.started_at = started.time
                sequence.num_cached_tokens = started.num_cached_tokens
                generation.add_progress(sequence, started.num_cached_tokens, started.time)
                self.started.add(generation)
        for id, num_processed in step.progress:
            if found := find(id):
                sequence, generation = found
                generation.add_progress(sequence, num_processed, now)
        for prefilled in step.prefilled:
            if found := find(prefilled.id):
                sequence, generation = found
                generation.add_prefill(sequence, prefilled, now)

    def _add_tokens(self, step: StepText, now: float) -> None:
        find = self._sent.get
        outputs = zip(step.ids, step.tokens, step.texts, strict=True)
        for index, (id, token, text) in enumerate(outputs):
            if found := find(id):
                sequence, generation = found
                event = generation.add_token(sequence, token, text, now)
                if index in step.logprobs:
                    event.logprobs = [step.logprobs[index]]
                if index in step.parts:
                    event.set_parts(step.parts[index])
        for id, count in step.reasoned.items():
            if found := find(id):
                found[0].num_reasoning_tokens = count
        if step.drafted:
            counts = Counter(step.ids)
            for id, count in step.drafted:
                if found := find(id):
                    found[0].num_drafted += count
                    found[0].num_accepted += max(counts[id] - 1, 0)

    def _finish(
        self, sequence: ClientSequence, generation: Generation, finished: FinishedText, now: float
    ) -> None:
        generation.add_finish(sequence, finished, now)
        # The scheduler finishes a sequence early if the pool has no more room for it.
        sequence.is_context_full = sequence.finished_by == "limit" and (
            len(sequence.output) < sequence.message.max_tokens
            or sequence.num_tokens >= self._context_length
        )
        # The detokenizer finishes some, of which the scheduler knows nothing.
        aborts = bool(finished.stop_string or finished.error)
        self._drop([sequence], finished.reason, aborts, now)
        if generation.error or not generation.num_unfinished:
            self._close(generation, now)

    def _finish_oversized(self, held: list[ClientSequence]) -> None:
        """Finishes those that no scheduler would take, since the context has shrunk."""
        limit = self._context_length
        for sequence in held:
            if not (generation := self._open.get(sequence)):  # a sibling has failed
                continue
            if sequence.output and sequence.num_tokens > limit:
                finished = FinishedText(sequence.id, "length")
                self._finish(sequence, generation, finished, time.monotonic())
            elif len(sequence.prompt) >= limit:
                field = prompt_field(generation.request.prompts)
                self._fail(generation, ApiError.too_long(field, len(sequence.prompt), limit))

    def _fail(self, generation: Generation, error: ApiError) -> None:
        generation.fail(error)
        self._close(generation, time.monotonic())

    def _close(self, generation: Generation, now: float) -> None:
        if generation.outcome:
            return
        generation.outcome = "completed"
        if generation.num_unfinished:
            generation.outcome = "failed" if generation.error else "aborted"
            self._drop([s for s in generation.sequences if s in self._open], "abort", True, now)
        for observer in self._observers:
            observer.on_close(generation, now)

    def _interrupt(self, sequences: list[ClientSequence]) -> bool:
        """Returns whether the crash is excused: it came of trying a suspect."""
        now = time.monotonic()
        was_trial = len(sequences) == 1 and sequences[0] in self._trials.values()
        for sequence in sequences:
            sequence.count_crash()
            self._blame.add_witness(sequence, sequence.message.tenant)
        self._take_back(sequences)
        if culprits := [each for each in sequences if each.num_crashes >= CULPRIT_CRASHES]:
            for sequence in culprits:
                self._culprits.add(sequence.message, now)
                if sequence in self._open:
                    self._blame.convict(sequence)
            alike = [each for each in self._backlog if self._culprits.has(each.message, now)]
            for generation in {self._open[sequence] for sequence in alike}:
                self._fail(generation, culprit_error())
        self._dispatch()
        return was_trial

    def _dispatch(self) -> None:
        """Sends all of the backlog that may go now."""
        for tenant, error in self._blame.pop_newly_barred().items():
            for generation in {g for s, g in self._open.items() if s.message.tenant == tenant}:
                self._fail(generation, error)
        backlog, trials = self._backlog, self._trials
        up = [i for i, each in enumerate(self._replicas) if each.is_up and self._has_detokenizer]
        for number in up:
            replica = self._replicas[number]
            replica.takes_suspects &= backlog.has_suspects
            if number in trials and trials[number].num_crashes < SUSPECT_CRASHES:
                cleared = trials.pop(number)
                if replica.takes_suspects:
                    self._take_back([cleared])
            if replica.takes_suspects and backlog.has_suspects and not self.loads[number]:
                trials[number] = backlog.pop_suspect()
                self._send([trials[number]], [number])
        usable = [number for number in up if number not in trials]
        by_prompt: dict[tuple[Generation, int], list[ClientSequence]] = {}
        while usable and (sequence := backlog.pop()):
            by_prompt.setdefault((self._open[sequence], sequence.first_choice), []).append(sequence)
        for choices in by_prompt.values():
            self._send(choices, usable)
        self._num_held = len(backlog)
        for observer in self._observers:
            observer.on_held(self._num_held)

    def _send(self, choices: list[ClientSequence], usable: list[int]) -> None:
        """Sends choices of one prompt, in one message for each replica that gets any."""
        first, loads = choices[0].message, self.loads
        by_replica = defaultdict(list)
        num_following = number = 0
        for sequence in choices:
            if not num_following:
                number = self._router.route(first.prompt, loads, first.tenant, first.cache, usable)
                num_free = self._num_slots - loads[number].total()
                num_following = min(num_free, CHOICES_A_ROUTE) if num_free > 0 else CHOICES_A_ROUTE
            num_following -= 1
            sequence.replica = number
            by_replica[number].append(sequence)
            self._sent[sequence.id] = sequence, self._open[sequence]
            loads[number][first.tenant] += 1
            if sequence.was_sent:
                for observer in self._observers:
                    observer.on_replay(sequence)
            sequence.was_sent = True
        for number, sequences in by_replica.items():
            self._replicas[number].sender.send(self._message(number, *sequences))

    def _message(self, replica: int, first: ClientSequence, *others: ClientSequence) -> Generate:
        return replace(
            first.message,
            id=first.id,
            max_tokens=min(first.message.max_tokens, self._context_length - len(first.prompt)),
            output=first.output,
            replica=replica,
            epoch=self._replicas[replica].epoch,
            siblings=[Sibling(s.id, s.message.sampling.choice, s.output) for s in others],
        )

    def _take_back(self, sequences: list[ClientSequence]) -> None:
        """Returns sequences that were sent to the backlog, under new ids."""
        self._withdraw(sequences, aborts=True)
        for sequence in sequences:
            sequence.id, sequence.is_replayed = next(self.ids), sequence.started_at is not None
        self._backlog.take_back(sequences)
        self._finish_oversized(sequences)

    def _drop(
        self, sequences: list[ClientSequence], reason: FinishReason, aborts: bool, now: float
    ) -> None:
        self._withdraw([each for each in sequences if each.id in self._sent], aborts)
        for sequence in sequences:
            generation = self._open.pop(sequence)
            self._backlog.discard(sequence)
            (self._blame.leave_unproven if reason == "abort" else self._blame.clear)(sequence)
            for observer in self._observers:
                observer.on_finish(sequence, generation, reason, now)

    def _withdraw(self, sequences: list[ClientSequence], aborts: bool) -> None:
        """Forgets that they were sent. With `aborts`, their schedulers are told to stop them."""
        by_replica = defaultdict(list)
        for sequence in sequences:
            del self._sent[sequence.id]
            load, tenant = self.loads[sequence.replica], sequence.message.tenant
            load[tenant] -= 1
            if not load[tenant]:
                del load[tenant]
            self._trials.pop(sequence.replica, None)
            by_replica[sequence.replica].append(sequence.id)
        for number, ids in by_replica.items():
            if aborts and self._replicas[number].is_up:
                self._replicas[number].sender.send(Abort(ids))

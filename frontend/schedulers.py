"""Keeps track of the sequences that the schedulers are running for us."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..ipc.channels import Sender
from ..ipc.sequences import Abort, Generate, SequenceId
from ..ipc.text import Ended, StepText
from .errors import ApiError
from .generation import Event, Generation


@dataclass(slots=True)
class _Running:
    generation: Generation
    choice: int
    counts_prompt: bool  # a prompt counts once in the usage, however many choices it has
    scheduler: Sender


class Schedulers:
    """Replies for a sequence that was aborted may still arrive, and are dropped."""

    def __init__(self, senders: list[Sender]) -> None:
        self._senders = senders
        self._running: dict[SequenceId, _Running] = {}

    def submit(self, sequences: list[Generate]) -> Generation:
        num_prompt_tokens = sum(len(s.prompt) for s in sequences if s.sampling.choice == 0)
        generation = Generation(len(sequences), num_prompt_tokens)
        for choice, sequence in enumerate(sequences):
            scheduler = self._route(sequence)
            scheduler.send(sequence)
            counts_prompt = sequence.sampling.choice == 0
            self._running[sequence.id] = _Running(generation, choice, counts_prompt, scheduler)
        return generation

    def abort(self, ids: Iterable[SequenceId]) -> None:
        by_scheduler = defaultdict(list)
        for id in ids:
            if running := self._running.pop(id, None):
                by_scheduler[running.scheduler].append(id)
        for scheduler, its_ids in by_scheduler.items():
            scheduler.send(Abort(its_ids))

    def fail_all(self, error: ApiError) -> None:
        for running in self._running.values():
            running.generation.fail(error)

    def on_step(self, step: StepText) -> None:
        find = self._running.get
        for started in step.started:
            if running := find(started.id):
                if running.counts_prompt:
                    running.generation.num_cached_tokens += started.num_cached_tokens
                if started.echo or started.logprobs:
                    running.generation.add(Event(running.choice, started.echo, started.logprobs))
        for index, (id, text) in enumerate(zip(step.ids, step.texts, strict=True)):
            if running := find(id):
                logprobs = [step.logprobs[index]] if index in step.logprobs else None
                running.generation.num_completion_tokens += 1
                running.generation.add(Event(running.choice, text, logprobs))
        for ended in step.ended:
            if running := find(ended.id):
                self._end(running, ended)

    def _end(self, running: _Running, ended: Ended) -> None:
        if ended.reason == "stop" or ended.reason == "length":
            running.generation.add(Event(running.choice, ended.text, None, ended.reason))
        else:
            running.generation.fail(ApiError(500, f"Generation failed: {ended.error or 'aborted'}"))
        if ended.stop_string is None and ended.error is None:
            del self._running[ended.id]
        else:  # it may be the detokenizer that ended it, of which the scheduler knows nothing
            self.abort([ended.id])

    def _route(self, sequence: Generate) -> Sender:
        """The scheduler that is to run a sequence."""
        (only,) = self._senders
        return only

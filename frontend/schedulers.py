"""Keeps track of the sequences that the schedulers are running for us."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..ipc.channels import Sender
from ..ipc.sequences import Abort, EngineInfo, Generate, SequenceId
from ..ipc.text import Ended, StepText
from .errors import ApiError
from .generation import Event, Generation
from .routing import Router


@dataclass(slots=True)
class _Running:
    generation: Generation
    choice: int
    counts_prompt: bool  # a prompt counts once in the usage, however many choices it has
    replica: int


class Schedulers:
    """Replies for a sequence that was aborted may still arrive, and are dropped."""

    def __init__(self, senders: list[Sender]) -> None:
        self._senders = senders
        self._running: dict[SequenceId, _Running] = {}
        self._loads = [0] * len(senders)  # each replica's share of `_running`

    def on_ready(self, engine: EngineInfo) -> None:
        num_pool_tokens = engine.num_pages * engine.page_size
        self._router = Router(len(self._senders), num_pool_tokens, engine.num_slots)

    def submit(self, sequences: list[Generate]) -> Generation:
        num_prompt_tokens = sum(len(s.prompt) for s in sequences if s.sampling.choice == 0)
        generation = Generation(len(sequences), num_prompt_tokens)
        for choice, sequence in enumerate(sequences):
            replica = self._router.route(sequence.prompt, self._loads, sequence.cache)
            self._senders[replica].send(sequence)
            self._loads[replica] += 1
            counts_prompt = sequence.sampling.choice == 0
            self._running[sequence.id] = _Running(generation, choice, counts_prompt, replica)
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
            self._forget(ended.id)
        else:  # it may be the detokenizer that ended it, of which the scheduler knows nothing
            self.abort([ended.id])

    def _forget(self, id: SequenceId) -> int:
        """Returns the replica that had the sequence."""
        replica = self._running.pop(id).replica
        self._loads[replica] -= 1
        return replica

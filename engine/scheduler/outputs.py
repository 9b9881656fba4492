"""Enters what each step brought into the sequences that it ran, until they end."""

import math
from dataclasses import dataclass, field

from ...ipc.sampling import Logprobs
from ...ipc.sequences import Finished, FinishReason, Launched, Prefilled, SequenceId, StepOutput
from ..cache.tiers.saver import Save
from ..step import NO_TOKEN, Chunk, StepPlan, StepResult
from .admission import Roster
from .sequence import Computed, Sequence

_NOT_FINITE = "the model's logits are not finite"


@dataclass(slots=True)
class Step:
    """A plan, with whom its results belong to: by the time they come, a slot may be another's."""

    number: int
    plan: StepPlan = field(default_factory=StepPlan)
    sampled: list[Sequence] = field(default_factory=list)  # for each decode and chunk that samples
    chunked: list[Sequence] = field(default_factory=list)  # one for each chunk
    newcomers: list[tuple[Sequence, int]] = field(default_factory=list)  # and where each starts
    saves: list[Save] = field(default_factory=list)
    launched_at: float = 0.0


class Ledger:
    def __init__(self, roster: Roster, context_length: int) -> None:
        self.sequences: dict[SequenceId, Sequence] = {}  # all that are not finished
        self.num_prefilled_tokens = 0
        self._roster = roster
        self._context_length = context_length

    def open(self, sequence: Sequence, output: StepOutput) -> None:
        """A sequence that could never run ends at once, or it would block the rest."""
        self.sequences[sequence.id] = sequence
        if not sequence.tokens or sequence.max_length > self._context_length:
            num_prompt = sequence.num_prompt_tokens
            error = (
                f"cannot run {num_prompt} prompt and {sequence.max_length - num_prompt} output "
                f"tokens in a context of {self._context_length}"
            )
            self.finish(sequence, output, "error", error)

    def start(self, sequence: Sequence, output: StepOutput) -> None:
        """Queue it, unless the output that it came with is all there is.

        Its matcher has yet to see the last token of that output.
        """
        if sequence.has_output:
            if sequence.matcher:
                sequence.matcher.advance(sequence.tokens[-1])
            self._end_after(sequence, sequence.tokens[-1], output)
        if not sequence.finished:
            self._roster.add(sequence)

    def abort(self, ids: list[SequenceId], output: StepOutput) -> None:
        for id in ids:
            if (sequence := self.sequences.get(id)) and not sequence.outcome:
                self.finish(sequence, output, "abort")

    def commit(self, step: Step, result: StepResult, output: StepOutput) -> None:
        output.launched += [
            Launched(sequence.id, step.launched_at, position)
            for sequence, position in step.newcomers
            if not sequence.finished
        ]
        for sequence, chunk in zip(step.chunked, step.plan.chunks, strict=True):
            self.num_prefilled_tokens += len(chunk.tokens)
            if not sequence.finished and not sequence.outcome:
                self._commit_chunk(sequence, chunk, result, output)
        for index in range(len(step.plan.decode_slots), len(step.sampled)):
            if result.tokens[index] != NO_TOKEN:
                self._vouch(step.sampled[index])

        drafted = [(step.sampled[index], len(draft)) for index, draft in step.plan.drafts.items()]
        output.drafted += [(each.id, count) for each, count in drafted if not each.finished]
        owners = step.sampled + [step.sampled[index] for index in result.accepted]
        for index, (sequence, token) in enumerate(zip(owners, result.tokens, strict=True)):
            if index >= len(step.sampled) and not sequence.finished:
                # A guess's KV counts only now, so no other can ever reach the cache.
                self._roster.running[sequence.id].table.num_computed += 1
            if token == NO_TOKEN:
                self._fail(sequence, output)
            elif sequence.outcome:
                self.finish(sequence, output, "length")
            elif not sequence.finished:
                self._append(sequence, token, result.logprobs.get(index), output)
        for sequence, _ in drafted:
            if not sequence.finished:
                self._roster.running[sequence.id].table.shrink()

    def finish(
        self, sequence: Sequence, output: StepOutput, reason: FinishReason, error: str | None = None
    ) -> None:
        sequence.finished = True
        del self.sequences[sequence.id]
        table = self._roster.remove(sequence)
        if table and (error or not sequence.outcome):
            table.release()
            table = None
        if sequence.outcome:
            sequence.outcome.set_result(Computed(table, sequence.num_cached_tokens, error))
        else:
            output.finished.append(Finished(sequence.id, reason, error))

    def fail_grammar(self, sequence: Sequence, output: StepOutput, problem: str) -> None:
        self.finish(sequence, output, "error", f"the grammar cannot be enforced: {problem}")
        output.finished[-1].is_invalid = True

    def _append(
        self, sequence: Sequence, token: int, logprobs: Logprobs | None, output: StepOutput
    ) -> None:
        matcher = sequence.matcher
        if not matcher or matcher.advance(token):
            if logprobs is not None:
                output.logprobs[len(output.ids)] = logprobs
            output.ids.append(sequence.id)
            output.tokens.append(token)
            sequence.tokens.append(token)
        else:
            self._disown_next_token(sequence)
        self._end_after(sequence, token, output)

    def _end_after(self, sequence: Sequence, token: int, output: StepOutput) -> None:
        matcher = sequence.matcher
        if matcher and matcher.error:
            self.fail_grammar(sequence, output, matcher.error)
        elif token in sequence.sampling.stop_token_ids or (matcher and matcher.is_complete):
            self.finish(sequence, output, "stop")
        elif len(sequence.tokens) == sequence.max_length:
            self.finish(sequence, output, "length")

    def _commit_chunk(
        self, sequence: Sequence, chunk: Chunk, result: StepResult, output: StepOutput
    ) -> None:
        if chunk.targets:  # after a preemption these may be ones that it already has
            scores = result.prompt_logprobs[chunk.slot]
            if any(math.isnan(score.logprob) for score in scores):
                self._fail(sequence, output)
                return
            sequence.prompt_logprobs[chunk.start : chunk.start + len(scores)] = scores
        if sequence.has_output:
            return
        if (end := chunk.start + len(chunk.tokens)) < sequence.num_prompt_tokens:
            output.progress.append((sequence.id, end))
            return
        logprobs = sequence.prompt_logprobs if sequence.scores_prompt else None
        output.prefilled.append(Prefilled(sequence.id, sequence.num_cached_tokens, logprobs))
        if not chunk.samples:
            self.finish(sequence, output, "length")

    def _vouch(self, sequence: Sequence) -> None:
        if running := self._roster.running.get(sequence.id):
            for node in running.table.nodes[: len(sequence.tokens) // self._roster.pool.page_size]:
                node.is_sound = True

    def _fail(self, sequence: Sequence, output: StepOutput) -> None:
        if not sequence.finished:
            self._disown_next_token(sequence)
            self.finish(sequence, output, "error", _NOT_FINITE)
        assert sequence.root is not None
        self._roster.pool.forget(sequence.root, sequence.tokens, writer=sequence.id)

    def _disown_next_token(self, sequence: Sequence) -> None:
        """The step ahead feeds in what was drawn, but that is no token of the sequence's."""
        if running := self._roster.running.get(sequence.id):
            running.table.num_computed = min(running.table.num_computed, len(sequence.tokens))

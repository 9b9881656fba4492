"""Decides what each step computes."""

from dataclasses import dataclass, field

from ...ipc.sequences import (
    EngineInfo,
    Finished,
    FinishReason,
    Generate,
    Prefilled,
    SequenceId,
    StepOutput,
)
from ..cache.pool import PagePool
from ..cache.table import PageTable, Start
from ..step import NO_TOKEN, Admission, Chunk, PageUpdate, StepPlan, StepResult
from .budget import StepBudget
from .cost import CostModel, measure
from .policy import PrefillOrder, WaitingQueue
from .sequence import Running, Sequence

_NOT_FINITE = "the model's logits are not finite"


@dataclass(slots=True)
class Step:
    """A plan, with whom its results belong to: by the time they come, a slot may be another's."""

    number: int
    plan: StepPlan = field(default_factory=StepPlan)
    sampled: list[Sequence] = field(default_factory=list)  # one for each token of the result
    chunked: list[Sequence] = field(default_factory=list)  # one for each chunk


class Scheduler:
    """Each `plan` may run one step ahead: all steps but the latest must have been committed.

    So a plan knows every token that earlier steps fed in, but not those that the latest samples.
    """

    def __init__(self, info: EngineInfo) -> None:
        self.pool = PagePool(info.num_pages, info.page_size)
        self.running: dict[SequenceId, Running] = {}  # oldest first
        self._info = info
        self._sequences: dict[SequenceId, Sequence] = {}  # all that are not finished
        self._waiting = WaitingQueue()
        self._free_slots = list(reversed(range(info.num_slots)))
        self._prefill_order = PrefillOrder()
        self._costs = CostModel()
        self._num_steps = 0
        self._may_admit = False  # something has changed since admission last stopped

    @property
    def idle(self) -> bool:
        return not self._sequences

    def add(self, request: Generate) -> list[Finished]:
        """Queue a sequence. One that could never run ends at once, or it would block the rest."""
        sequence = Sequence(request)
        if not request.prompt or sequence.max_length > self._info.context_length:
            error = (
                f"cannot run {len(request.prompt)} prompt and {request.max_tokens} output tokens "
                f"in a context of {self._info.context_length}"
            )
            return [Finished(request.id, "error", error)]
        self._sequences[sequence.id] = sequence
        self._waiting.add(sequence)
        self._may_admit = True
        return []

    def abort(self, ids: list[SequenceId]) -> list[Finished]:
        return [self._finish(self._sequences[id], "abort") for id in ids if id in self._sequences]

    def plan(self) -> Step | None:
        """The next step, or None if there is nothing to compute before the latest is committed."""
        self._num_steps += 1
        step = Step(self._num_steps)
        # A sequence that was just preempted may have a token under way, so it cannot return yet.
        if not self._plan_decodes(step) and self._may_admit:
            self._admit()
        self._plan_chunks(step)
        return step if step.plan.decode_slots or step.plan.chunks else None

    def commit(self, step: Step, result: StepResult) -> StepOutput:
        self._costs.observe(measure(step.plan), result.seconds)
        output = StepOutput()
        for sequence, chunk in zip(step.chunked, step.plan.chunks, strict=True):
            if not sequence.finished:
                self._commit_chunk(sequence, chunk, result, output)

        for index, (sequence, token) in enumerate(zip(step.sampled, result.tokens, strict=True)):
            if token == NO_TOKEN:
                self._fail(sequence, output)
            elif not sequence.finished:
                if index in result.logprobs:
                    output.logprobs[len(output.ids)] = result.logprobs[index]
                output.ids.append(sequence.id)
                output.tokens.append(token)
                sequence.tokens.append(token)
                if token in sequence.sampling.stop_token_ids:
                    output.finished.append(self._finish(sequence, "stop"))
                elif len(sequence.tokens) == sequence.max_length:
                    output.finished.append(self._finish(sequence, "length"))
        return output

    def _plan_decodes(self, step: Step) -> bool:
        """One row for each decoding sequence. Returns whether any had to be preempted."""
        plan, page_size, preempted = step.plan, self._info.page_size, False
        for running in list(self.running.values()):
            if not running.decoding or (preempted and running.sequence.id not in self.running):
                continue
            table = running.table
            position = table.num_computed
            if position + 1 >= running.sequence.max_length:  # its last token is under way
                self._vacate(running)
                continue
            if position % page_size:
                table.num_computed += 1
            else:
                while running.sequence.id in self.running and not table.grow():
                    self._preempt_newest()
                    preempted = True
                if running.sequence.id not in self.running:
                    break
                table.num_computed += 1
                plan.page_updates.append(PageUpdate(running.slot, *table.report()))
            plan.decode_slots.append(running.slot)
            plan.decode_positions.append(position)
            step.sampled.append(running.sequence)
        return preempted

    def _preempt_newest(self) -> None:
        running = next(reversed(self.running.values()))
        self._vacate(running)
        self._waiting.add_preempted(running.sequence)

    def _admit(self) -> None:
        self._may_admit = False
        while self._free_slots and (sequence := self._waiting.peek()):
            # Without a spare page for each running sequence, a newcomer is soon preempted again.
            table = PageTable.claim(
                self.pool, sequence.id, sequence.tokens, sequence.num_reusable, len(self.running)
            )
            if table is None:
                return
            self._waiting.pop()
            self.running[sequence.id] = Running(sequence, self._free_slots.pop(), table)

    def _plan_chunks(self, step: Step) -> None:
        prefilling = [running for running in self.running.values() if not running.decoding]
        if not prefilling:
            return
        for running in prefilling:
            running.table.catch_up()
        oldest = prefilling[0].table
        oldest_before = oldest.num_computed

        budget = StepBudget(self._costs, step.plan, self._info.max_prefill_length)
        for running in self._prefill_order.arrange(prefilling):
            if start := running.table.find_start(step.number):
                sequence = running.sequence
                num_pending = len(sequence.tokens) - start.position
                if count := budget.take(start.position, num_pending, sequence.scores_prompt):
                    self._plan_chunk(step, running, start, start.position + count)
            if budget.exhausted:
                break

        oldest.catch_up()
        num_chunk_tokens = sum(len(chunk.tokens) for chunk in step.plan.chunks)
        self._prefill_order.record(oldest.num_computed - oldest_before, num_chunk_tokens)

    @staticmethod
    def _plan_chunk(step: Step, running: Running, start: Start, end: int) -> None:
        plan, sequence, slot = step.plan, running.sequence, running.slot
        tokens = sequence.tokens
        if not running.started:
            running.started = True
            admission = Admission(slot, sequence.sampling, tokens[:], sequence.num_prompt_tokens)
            plan.admissions.append(admission)
        if start.copy:
            plan.page_copies.append(start.copy)
        running.table.fill(end, step.number)
        plan.page_updates.append(PageUpdate(slot, *running.table.report()))

        running.decoding = end == len(tokens)
        samples = running.decoding and end < sequence.max_length
        targets = tokens[start.position + 1 : end + 1] if sequence.scores_prompt else []
        plan.chunks.append(
            Chunk(slot, start.position, tokens[start.position : end], samples, targets)
        )
        sequence.num_prefilled += end - start.position
        step.chunked.append(sequence)
        if samples:
            step.sampled.append(sequence)

    def _commit_chunk(
        self, sequence: Sequence, chunk: Chunk, result: StepResult, output: StepOutput
    ) -> None:
        if chunk.targets:  # after a preemption these may be ones that it already has
            scores = result.prompt_logprobs[chunk.slot]
            sequence.prompt_logprobs[chunk.start : chunk.start + len(scores)] = scores
        if sequence.has_output or chunk.start + len(chunk.tokens) < sequence.num_prompt_tokens:
            return
        num_cached = max(0, sequence.num_prompt_tokens - sequence.num_prefilled)
        logprobs = sequence.prompt_logprobs if sequence.scores_prompt else None
        output.prefilled.append(Prefilled(sequence.id, num_cached, logprobs))
        if not chunk.samples:
            output.finished.append(self._finish(sequence, "length"))

    def _fail(self, sequence: Sequence, output: StepOutput) -> None:
        if not sequence.finished:
            if running := self.running.get(sequence.id):  # the step ahead feeds in no real token
                running.table.num_computed = min(running.table.num_computed, len(sequence.tokens))
            output.finished.append(self._finish(sequence, "error", _NOT_FINITE))
        self.pool.forget(sequence.tokens, writer=sequence.id)

    def _finish(
        self, sequence: Sequence, reason: FinishReason, error: str | None = None
    ) -> Finished:
        sequence.finished = True
        del self._sequences[sequence.id]
        if running := self.running.get(sequence.id):
            self._vacate(running)
        else:
            self._waiting.discard(sequence)
            self._may_admit = True
        return Finished(sequence.id, reason, error)

    def _vacate(self, running: Running) -> None:
        del self.running[running.sequence.id]
        running.table.release()
        self._free_slots.append(running.slot)
        self._may_admit = True

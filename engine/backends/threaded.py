"""A runner for back ends that compute synchronously: one thread takes their steps in turn."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from ...ipc.sampling import Logprobs
from ...ipc.sequences import EngineInfo
from ..sampling.state import Logits, SamplingState
from ..step import NO_TOKEN, PageId, PendingStep, Slot, StepPlan, StepResult
from .batch import Batch, PageTable


class Model(Protocol):
    def save_pages(self, pages: list[PageId]) -> bytes: ...

    def load_pages(self, pages: list[PageId], data: bytes) -> None: ...

    def copy_page(self, source: PageId, destination: PageId) -> None: ...

    def forward(self, batch: Batch, table: PageTable) -> Logits:
        """[outputs, vocabulary], valid until the next call."""
        ...


class Sampler(Protocol):
    def draw(
        self, logits: Logits, states: Sequence[SamplingState], positions: Sequence[int]
    ) -> list[int]:
        """A token for each row of adjusted logits, or NO_TOKEN."""
        ...

    def score(self, logits: Logits, tokens: Sequence[int], top: Sequence[int]) -> list[Logprobs]:
        """For each row, the logprob of its token and of its `top` likeliest."""
        ...


class ThreadedRunner:
    def __init__(self, info: EngineInfo, model: Model, sampler: Sampler) -> None:
        self.info = info
        self._model = model
        self._sampler = sampler
        self._table = PageTable(info)
        self._states: dict[Slot, SamplingState] = {}
        self._thread = ThreadPoolExecutor(1, "step")

    def launch(self, plan: StepPlan) -> PendingStep:
        return self._thread.submit(self._step, plan)

    def _step(self, plan: StepPlan) -> StepResult:
        start = time.perf_counter()
        for admission in plan.admissions:
            self._states[admission.slot] = SamplingState(admission)
        self._table.update(plan)
        saved = self._model.save_pages(plan.page_saves) if plan.page_saves else b""
        if plan.page_loads:
            self._model.load_pages(plan.page_loads, plan.loaded)
        for source, destination in plan.page_copies:
            self._model.copy_page(source, destination)
        result = self._compute(plan) if plan.decode_slots or plan.chunks else StepResult([])
        result.saved, result.seconds = saved, time.perf_counter() - start
        return result

    def _compute(self, plan: StepPlan) -> StepResult:
        batch = Batch.of(plan)
        batch.tokens[: batch.num_decodes] = [self._states[s].last_token for s in plan.decode_slots]

        logits = self._model.forward(batch, self._table)

        result = self._sample(batch, logits[: batch.num_samples])
        row = 0
        for slot, count in batch.scored:
            result.prompt_logprobs[slot] = self._sampler.score(
                logits[batch.num_samples + row :][:count],
                batch.targets[row : row + count],
                [self._states[slot].sampling.prompt_logprobs or 0] * count,
            )
            row += count
        return result

    def _sample(self, batch: Batch, logits: Logits) -> StepResult:
        states = [self._states[slot] for slot in batch.sample_slots.tolist()]
        asking = [row for row, state in enumerate(states) if state.sampling.logprobs is not None]
        unadjusted = logits[asking] if asking else None
        for row, state in enumerate(states):
            state.adjust(logits[row])
        tokens = self._sampler.draw(logits, states, batch.sample_positions.tolist())
        for state, token in zip(states, tokens, strict=True):
            if token != NO_TOKEN:
                state.append(token)
        if unadjusted is None:
            return StepResult(tokens)
        scores = self._sampler.score(
            unadjusted,
            [states[row].last_token for row in asking],
            [states[row].sampling.logprobs or 0 for row in asking],
        )
        return StepResult(tokens, dict(zip(asking, scores, strict=True)))

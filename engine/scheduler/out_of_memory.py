"""What follows when a step runs out of memory: its sequences start over, in smaller steps."""

import logging
from collections.abc import Callable

from ...ipc.sequences import EngineInfo, StepOutput
from .admission import Roster
from .budget import MIN_CHUNK_TOKENS
from .outputs import Ledger, Step
from .scheduler import Scheduler

log = logging.getLogger(__name__)

SECONDS_IN_SMALL_STEPS = 30.0


class Shortage:
    """Steps only grow again when a sequence ends, so each one ends, at worst with an error."""

    def __init__(
        self,
        info: EngineInfo,
        scheduler: Scheduler,
        roster: Roster,
        ledger: Ledger,
        clock: Callable[[], float],
    ) -> None:
        self._info = info
        self._scheduler = scheduler
        self._roster = roster
        self._ledger = ledger
        self._clock = clock
        self._until: float | None = None  # set while steps are kept small

    def start_over(self, lost: list[Step], output: StepOutput) -> None:
        """The first of `lost` failed, and the other was built on it. None is under way any more."""
        for step in lost:
            for sequence, chunk in zip(step.chunked, step.plan.chunks, strict=True):
                sequence.num_prefilled -= len(chunk.tokens)
        self._roster.preempt_all([each for step in lost for each in step.sampled + step.chunked])
        # Pages count as filled once a step is planned, and others may have built on them since.
        self._roster.pool.clear()

        involved = {*lost[0].sampled, *lost[0].chunked}
        num_tokens = sum(len(chunk.tokens) for chunk in lost[0].plan.chunks)
        log.warning(
            "WARNING: out of memory in a step of %d sequences and %d prompt tokens",
            len(involved),
            num_tokens,
        )
        self._until = self._clock() + SECONDS_IN_SMALL_STEPS
        if num_tokens > max(len(involved), MIN_CHUNK_TOKENS):
            self._scheduler.max_prefill_length = max(num_tokens // 4, MIN_CHUNK_TOKENS)
        elif len(involved) > 1:
            self._roster.set_num_slots(len(involved) // 2)
        else:
            self._lift()
            for sequence in involved:
                if not sequence.finished:
                    error = f"the device ran out of memory at {len(sequence.tokens)} tokens"
                    self._ledger.finish(sequence, output, "error", error)

    def tend(self, output: StepOutput) -> None:
        if self._until is None:
            return
        if not self._ledger.sequences or (output.finished and self._clock() >= self._until):
            self._lift()

    def _lift(self) -> None:
        self._until = None
        self._scheduler.max_prefill_length = self._info.max_prefill_length
        self._roster.set_num_slots(self._info.num_slots)

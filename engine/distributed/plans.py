"""Rank 0 alone schedules; the other ranks launch the plans that it sends them."""

import zlib
from collections import deque
from typing import NoReturn, TypeVar

import torch
import torch.distributed as dist
from msgspec import msgpack

from ..step import Masks, PendingStep, Runner, StepPlan, StepResult

T = TypeVar("T", StepPlan, Masks)


class PlanChannel:
    """From rank 0 to all the others: a header of (length, checksum), then the message's bytes."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def send(self, message: StepPlan | Masks | None, checksum: int) -> None:
        data = bytearray() if message is None else bytearray(msgpack.encode(message))
        dist.broadcast(torch.tensor([len(data), checksum]), 0, self._group)
        if data:
            dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, self._group)

    def receive(self, kind: type[T]) -> tuple[T | None, int]:
        header = torch.empty(2, dtype=torch.int64)
        dist.broadcast(header, 0, self._group)
        length, checksum = header.tolist()
        if not length:
            return None, checksum
        data = bytearray(length)
        dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, self._group)
        return msgpack.decode(data, type=kind), checksum


class Leader:
    """Rank 0's runner. With each plan goes a checksum of the last tokens that it has read."""

    def __init__(self, runner: Runner, channel: PlanChannel) -> None:
        self.info = runner.info
        self._runner = runner
        self._channel = channel
        self._pending: deque[PendingStep] = deque()
        self._checksum = 0

    def launch(self, plan: StepPlan) -> PendingStep:
        """Stands in for the step itself: masks are for the latest, and results come in order."""
        self._channel.send(plan, self._checksum)
        self._pending.append(self._runner.launch(plan))
        return self

    def set_masks(self, masks: Masks) -> None:
        self._channel.send(masks, self._checksum)
        self._pending[-1].set_masks(masks)

    def result(self) -> StepResult:
        step = self._pending.popleft()
        if not self._pending:
            # No plan makes the others read this step's result, so its failure there would hang us.
            self._channel.send(None, self._checksum)
        result = step.result()
        self._checksum = _checksum(result)
        return result


def follow(runner: Runner, channel: PlanChannel) -> NoReturn:
    """Keep in step with the `Leader`: launch its plan, then wait for the step before that one."""
    launched: PendingStep | None = None
    checksum = 0
    while True:
        plan, leaders_checksum = channel.receive(StepPlan)
        if checksum != leaders_checksum:  # each rank feeds its own tokens into its shard
            raise RuntimeError(
                "this rank sampled other tokens than rank 0; ranks need the same kind of processor"
            )
        previous, launched = launched, None if plan is None else runner.launch(plan)
        if previous is not None:
            checksum = _checksum(previous.result())
        if plan is not None and plan.awaits_masks:
            masks, _ = channel.receive(Masks)
            assert launched is not None
            assert masks is not None
            launched.set_masks(masks)


def _checksum(result: StepResult) -> int:
    return zlib.crc32(msgpack.encode(result.tokens))

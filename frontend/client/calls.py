"""Makes calls to the schedulers about their caches, and hands each its answer."""

import asyncio
import itertools
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from ...ipc.calls import (
    Call,
    CallAnswer,
    CallId,
    CallRefused,
    ExportPin,
    ExportTokens,
    ImportKv,
    KeepRecords,
    Pin,
    Prepare,
    SaveCache,
)
from ...ipc.channels import Sender
from ..errors import ApiError
from ..recovery.blame import Blame
from .answers import MAX_CRASHES, PendingAnswers

Expected = TypeVar("Expected", bound=CallAnswer)
Result = TypeVar("Result")

Computing = Pin | ExportPin | ExportTokens | ImportKv  # the calls that run a tenant's tokens

STATUS = {"invalid": 400, "not_found": 404, "no_room": 409, "failed": 500}


@dataclass(slots=True, eq=False)
class _OpenCall:
    call: Call
    replica: int
    is_sent: bool = False  # to the replica's present process
    num_crashes: int = 0


class SchedulerCalls(PendingAnswers[CallAnswer]):
    """While a replica is down, its calls wait. Only `Prepare` goes ahead."""

    def __init__(self, replicas: list[Sender], blame: Blame | None = None) -> None:
        super().__init__()
        self.num_replicas = len(replicas)
        self.replicas = list(range(len(replicas)))  # but for those that have been given up
        self._senders = replicas
        self._blame = blame or Blame()
        self._ids = itertools.count()
        self._open: dict[CallId, _OpenCall] = {}
        self._down: set[int] = set()

    @property
    def replicas_to_ask(self) -> list[int]:
        """The replicas to ask what they hold: those that are up, or else all."""
        return [replica for replica in self.replicas if replica not in self._down] or self.replicas

    async def ask(self, call: Call, replica: int = 0) -> CallAnswer:
        """Sends a copy of the call under an id of its own, so the given id may be anything."""
        call = replace(call, id=next(self._ids))
        if replica not in self.replicas:
            replica = self.replicas_to_ask[0]
        if isinstance(call, Computing):
            self._blame.check(call.tenant)
        if not isinstance(call, SaveCache):
            self.check_open()
        elif replica in self._down:
            return CallRefused(call.id, "failed", "a scheduler was being restarted")
        self._open[call.id] = entry = _OpenCall(call, replica)
        try:
            if replica not in self._down or isinstance(call, Prepare):
                self._send(entry)
            return await self.wait_for(call.id)
        finally:
            del self._open[call.id]
            self._blame.leave_unproven(entry)  # a call is never tried alone, so never convicted

    def on_answer(self, answer: CallAnswer) -> None:
        """A dead process's last answers do not count, since what it did has died with it."""
        if (entry := self._open.get(answer.id)) and entry.is_sent:
            entry.is_sent = False
            self._blame.clear(entry)
            self.resolve(answer.id, answer)

    def has_work(self, replica: int) -> bool:
        return any(entry.is_sent and entry.replica == replica for entry in self._open.values())

    def suspend(self, replica: int) -> None:
        self._down.add(replica)
        for id, entry in self._open.items():
            if entry.replica == replica and entry.is_sent:
                entry.is_sent = False
                entry.num_crashes += 1
                if isinstance(entry.call, Computing):
                    self._blame.add_witness(entry, entry.call.tenant)
                if entry.num_crashes == MAX_CRASHES:
                    problem = f"the scheduler crashed {MAX_CRASHES} times during this request"
                    self.resolve(id, CallRefused(id, "failed", problem))

    def resume(self, replica: int) -> None:
        self._down.discard(replica)
        self._appoint_recorder()
        for entry in self._open.values():
            if entry.replica == replica and not entry.is_sent:
                self._send(entry)

    def give_up(self, replica: int) -> None:
        """It will not be back, so another answers in its place."""
        self.replicas.remove(replica)
        self._appoint_recorder()
        for entry in self._open.values():
            if entry.replica == replica and not isinstance(entry.call, Prepare):
                entry.replica = self.replicas_to_ask[0]
                if entry.replica not in self._down:
                    self._send(entry)

    async def ask_all(self, call: Call) -> list[CallAnswer]:
        return await asyncio.gather(*(self.ask(call, i) for i in self.replicas))

    def _appoint_recorder(self) -> None:
        if (first := self.replicas[0]) and first not in self._down:
            self._senders[first].send(KeepRecords(next(self._ids)))

    def _send(self, entry: _OpenCall) -> None:
        self._senders[entry.replica].send(entry.call)
        entry.is_sent = True


async def uninterrupted(work: Awaitable[Result]) -> Result:
    """A scheduler cannot abort a call, so a caller that is cancelled leaves only at its end."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.gather(task, return_exceptions=True)


def expect(answer: CallAnswer, kind: type[Expected]) -> Expected:
    """Returns the answer if it is of that kind, and raises an `ApiError` for `CallRefused`."""
    if isinstance(answer, CallRefused):
        raise ApiError(STATUS[answer.reason], answer.message, code=answer.reason)
    assert isinstance(answer, kind)
    return answer

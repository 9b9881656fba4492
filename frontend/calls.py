"""Makes calls to the schedulers about their caches, and hands each its answer."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ..ipc.calls import Call, CallAnswer, CallId, Declined
from ..ipc.channels import Sender
from .answers import Answers
from .errors import ApiError

Expected = TypeVar("Expected", bound=CallAnswer)
Result = TypeVar("Result")

STATUS = {"invalid": 400, "not_found": 404, "no_room": 409, "failed": 500}


class Calls(Answers[CallAnswer]):
    def __init__(self, replicas: list[Sender]) -> None:
        super().__init__()
        self._replicas = replicas
        self._ids = itertools.count()

    async def ask(self, make: Callable[[CallId], Call], replica: int = 0) -> CallAnswer:
        call = make(next(self._ids))
        self._replicas[replica].send(call)
        return await self.wait_for(call.id)

    async def ask_all(self, make: Callable[[CallId], Call]) -> list[CallAnswer]:
        return await asyncio.gather(*(self.ask(make, i) for i in range(len(self._replicas))))


async def see_through(work: Awaitable[Result]) -> Result:
    """A scheduler cannot abort a call, so a caller that is cancelled leaves only at its end."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.gather(task, return_exceptions=True)


def expect(answer: CallAnswer, kind: type[Expected]) -> Expected:
    """The answer that was hoped for, or the client's error."""
    if isinstance(answer, Declined):
        raise ApiError(STATUS[answer.reason], answer.message, code=answer.reason)
    assert isinstance(answer, kind)
    return answer

"""Hands each answer from a worker to the request that waits for it."""

import asyncio
from typing import Generic, TypeVar

from ..errors import ApiError

Answer = TypeVar("Answer")

MAX_CRASHES = 3  # of workers that were at one job, which is then taken to be their cause


class PendingAnswers(Generic[Answer]):
    """An answer that nobody waits for any more is dropped."""

    def __init__(self) -> None:
        self._waiting: dict[int, asyncio.Future[Answer | ApiError]] = {}
        self._closed_because: ApiError | None = None

    def check_open(self) -> None:
        if self._closed_because is not None:
            raise self._closed_because

    async def wait_for(self, id: int) -> Answer:
        self._waiting[id] = asyncio.get_running_loop().create_future()
        try:
            answer = await self._waiting[id]
        finally:
            del self._waiting[id]
        if isinstance(answer, ApiError):
            raise answer
        return answer

    def resolve(self, id: int, answer: Answer | ApiError) -> None:
        future = self._waiting.get(id)
        if future is not None and not future.done():
            future.set_result(answer)

    def close(self, error: ApiError) -> None:
        self._closed_because = error
        for id in self._waiting:
            self.resolve(id, error)

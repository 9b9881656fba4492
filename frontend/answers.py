"""Hands each answer from a worker to the request that waits for it."""

import asyncio
from typing import Generic, TypeVar

from .errors import ApiError

Answer = TypeVar("Answer")

MAX_CRASHES = 3  # of workers that were at one job, which is then taken to be their cause


class Answers(Generic[Answer]):
    """One that nobody waits for any more is dropped."""

    def __init__(self) -> None:
        self._waiting: dict[int, asyncio.Future[Answer | ApiError]] = {}

    async def wait_for(self, id: int) -> Answer:
        self._waiting[id] = asyncio.get_running_loop().create_future()
        try:
            answer = await self._waiting[id]
        finally:
            del self._waiting[id]
        if isinstance(answer, ApiError):
            raise answer
        return answer

    def on_answer(self, id: int, answer: Answer | ApiError) -> None:
        future = self._waiting.get(id)
        if future is not None and not future.done():
            future.set_result(answer)

    def fail_all(self, error: ApiError) -> None:
        for id in self._waiting:
            self.on_answer(id, error)

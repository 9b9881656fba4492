"""The frontend's side of the workers, with the one listen loop that hears every reply."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NoReturn

from msgspec import msgpack

from ..ipc.channels import FRONTEND, Inbox, Sender
from ..ipc.errors import StartupError
from ..ipc.lifecycle import Failed, Joining, Loading, Ready
from ..ipc.text import StepText
from .admission import Model, make_sequences
from .errors import ApiError
from .generation import Generation
from .readiness import Readiness
from .request import Request
from .schedulers import Schedulers
from .tokenizers import Answer, Tokenizers

Reply = StepText | Answer | Loading | Joining | Ready | Failed

# When replies pile up, a stream's tokens share a write. This bounds the wait for everything else.
MAX_REPLIES_AT_ONCE = 32


class Pipeline:
    def __init__(
        self, directory: Path, workers: list[str], tokenizers: list[str], replicas: list[str]
    ) -> None:
        self.readiness = Readiness(workers)
        self.ready = asyncio.Event()
        self._inbox: Inbox[Reply] = Inbox(directory, FRONTEND, msgpack.Decoder(Reply))
        self._tokenizers = Tokenizers([Sender(directory, name) for name in tokenizers])
        self._schedulers = Schedulers([Sender(directory, name) for name in replicas])
        self._sequence_ids = itertools.count()
        self._closed_because: str | None = None

    def model(self) -> Model:
        """The loaded model, or a 503 that says why there is none."""
        if self._closed_because is not None:
            raise ApiError(503, self._closed_because)
        if self.readiness.model is None:
            raise ApiError(503, f"Loading model: {self.readiness.loading.phase}", code="loading")
        return self.readiness.model

    @asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[Generation]:
        """Entering refuses the request or starts it. Leaving stops whatever is still running."""
        prompts = await self._tokenizers.encode(request, self.model().engine.context_length)
        sequences = make_sequences(request, prompts, self.model(), self._sequence_ids)
        try:
            yield self._schedulers.submit(sequences)
        finally:
            self._schedulers.abort(sequence.id for sequence in sequences)

    def close(self, reason: str) -> None:
        """Fail every open request, and all that follow."""
        self._closed_because = reason
        self._tokenizers.fail_all(ApiError(503, reason))
        self._schedulers.fail_all(ApiError(503, reason))

    async def listen(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        arrived = asyncio.Event()
        loop.add_reader(self._inbox.fileno(), arrived.set)
        try:
            while True:
                for _ in range(MAX_REPLIES_AT_ONCE):
                    if not self._inbox.has_mail():
                        arrived.clear()
                        await arrived.wait()
                        break
                    self._handle(self._inbox.receive())
                else:
                    await asyncio.sleep(0)
        finally:
            loop.remove_reader(self._inbox.fileno())

    def _handle(self, reply: Reply) -> None:
        match reply:
            case StepText():
                self._schedulers.on_step(reply)
            case Loading():
                self.readiness.on_loading(reply)
            case Joining():
                self.readiness.joining.add(reply.worker)
            case Ready():
                self.readiness.on_ready(reply)
                if self.readiness.model is not None:
                    self._schedulers.on_ready(self.readiness.model.engine)
                    self.ready.set()
            case Failed():
                raise StartupError(reply.message)
            case _:
                self._tokenizers.on_answer(reply.id, reply)

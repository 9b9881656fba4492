"""The frontend's side of the workers, with the one listen loop that hears every reply."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NoReturn

from msgspec import msgpack

from ...ipc.calls import CallAnswer, Declined, Prepare, SaveCache
from ...ipc.channels import DETOKENIZER, FRONTEND, Inbox, Sender
from ...ipc.errors import StartupError
from ...ipc.lifecycle import Alive, Failed, Joining, Loading, Ready, Role
from ...ipc.prompts import Chat, Converted, Refused, Tokenized, TooLong
from ...ipc.replies import ReplyRules
from ...ipc.sequences import EngineInfo
from ...ipc.text import StepText
from ..api.llamacpp.slots import Slots
from ..errors import ApiError
from ..recovery.outages import Outages
from ..stats.record import Record
from ..stats.tracker import Tracker
from .admission import LoadedModel, check_prompt, make_sequences
from .calls import Calls
from .gate import Gate
from .generation import Generation
from .pins import Pins
from .readiness import Readiness
from .request import Options, Prompts, Request, prompt_field
from .rules import check_rules, check_tools
from .schedulers import Schedulers
from .tokenizers import Answer, Tokenizers

Reply = StepText | Answer | CallAnswer | Loading | Joining | Ready | Failed | Alive

# When replies pile up, a stream's tokens share a write. This bounds the wait for everything else.
MAX_REPLIES_AT_ONCE = 32


class EngineClient:
    def __init__(
        self,
        directory: Path,
        workers: list[str],
        tokenizers: list[str],
        replicas: list[str],
        num_slots: int,
    ) -> None:
        self.readiness = Readiness(workers)
        self.tracker = Tracker(len(replicas))
        self._inbox: Inbox[Reply] = Inbox(directory, FRONTEND, msgpack.Decoder(Reply))
        by_name = {name: Sender(directory, name) for name in [*tokenizers, *replicas, DETOKENIZER]}
        self._tokenizers = Tokenizers([by_name[name] for name in tokenizers])
        senders = [by_name[name] for name in replicas]
        self._schedulers = Schedulers(senders, self.tracker)
        self.calls = Calls(senders)
        self.slots = Slots(num_slots)
        self._pins = Pins(self.calls)
        self.gate = Gate()
        self.outages = Outages(
            by_name, replicas, self._schedulers, self.calls, self._pins, self._tokenizers
        )
        self._model: LoadedModel | None = None
        self._closed_because: str | None = None

    async def prepare(self) -> LoadedModel:
        """Wait for the workers and have the system prompt computed. Then requests are taken."""
        model = await self.readiness.wait()
        tokens = model.system_prompt
        if tokens:
            _check_system_prompt(len(tokens), model.engine)
            self.readiness.on_loading(
                Loading(f"computing the system prompt ({len(tokens)} tokens)")
            )
        for answer in await self.calls.ask_all(lambda id: Prepare(id, tokens)):
            if isinstance(answer, Declined):
                raise StartupError(f"--system-prompt-file cannot be used: {answer.message}")
        self._schedulers.on_ready(model.engine)
        self.tracker.on_ready(model.engine, time.monotonic())
        self._model = model
        return model

    async def resume(self, inbox: str) -> str | None:
        """A worker that was replaced is ready. Returns what went wrong."""
        self._model = self.readiness.model()  # its pool may be smaller
        return await self.outages.end(inbox, self._model.system_prompt)

    def check_health(self) -> None:
        """Raises the 503 of `model`, or one for a server that still answers its open requests."""
        self.model()
        self.gate.check()
        if names := ", ".join(self.outages.down.values()):
            raise ApiError(503, f"Recovering: restarting {names}.", code="recovering")

    def model(self) -> LoadedModel:
        """The loaded model, or a 503 that says why there is none."""
        if self._closed_because is not None:
            raise ApiError(503, self._closed_because)
        if self._model is None:
            raise ApiError(503, f"Loading model: {self.readiness.loading.phase}", code="loading")
        return self._model

    def pins(self) -> Pins:
        """The pins, or the 503 of `model`."""
        self.model()
        return self._pins

    def tokenizers(self) -> Tokenizers:
        """The tokenizers, or the 503 of `model`."""
        self.model()
        return self._tokenizers

    @asynccontextmanager
    async def generate(
        self, request: Request, record: Record, with_progress: bool = False
    ) -> AsyncIterator[Generation]:
        """Entering refuses the request or starts it. Leaving stops whatever is still running."""
        check_rules(request)
        encoded = await self._encode(request.prompts, request.caller.namespace, request.rules)
        if request.options.text_bias:
            await self._bias_texts(request.options)
        sequences = make_sequences(request, encoded, self.model(), self._schedulers.ids)
        queued_at = time.monotonic()  # a scheduler may launch one before the last is sent
        generation = self._schedulers.submit(sequences, record, with_progress)
        generation.num_marked_tokens = encoded.breakpoint or 0
        self.tracker.admit(record, queued_at)
        try:
            with self.slots.follow(request, generation):
                yield generation
        finally:
            self.tracker.release(record)
            self._schedulers.cancel(generation)

    async def encode_prefix(self, prefix: Chat | str | list[int], namespace: str) -> list[int]:
        """Checked like a prompt, since one will have to begin with it."""
        prompts: Prompts = prefix if isinstance(prefix, Chat) else [prefix]
        (tokens,) = (await self._encode(prompts, namespace)).prompts
        check_prompt(tokens, prompt_field(prompts), self.model().engine)
        return tokens

    async def count_tokens(self, chat: Chat, namespace: str) -> int:
        """The prompt tokens that the chat would have, even if they do not fit the context."""
        return len((await self._encode(chat, namespace)).prompts[0])

    def close(self, reason: str) -> None:
        """Fail every open request, and all that follow."""
        self._closed_because = reason
        self._tokenizers.close(ApiError(503, reason))
        self._schedulers.fail_all(ApiError(503, reason))
        self.calls.close(ApiError(503, reason))

    async def save_cache(self) -> list[str]:
        """After `close`. Returns what went wrong."""
        answers = await self.calls.ask_all(SaveCache)
        return [answer.message for answer in answers if isinstance(answer, Declined)]

    async def listen(self, on_failure: Callable[[Role, str], None]) -> NoReturn:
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
                    self._handle(self._inbox.receive(), on_failure)
                else:
                    await asyncio.sleep(0)
        finally:
            loop.remove_reader(self._inbox.fileno())

    async def _encode(
        self, prompts: Prompts, namespace: str, rules: ReplyRules | None = None
    ) -> Tokenized:
        if isinstance(prompts, Chat):
            check_tools(prompts.tools)
        context_length = self.model().engine.context_length
        return await self._tokenizers.encode(prompts, namespace, context_length, rules)

    async def _bias_texts(self, options: Options) -> None:
        texts: list[list[str | int]] = [[text] for text in options.text_bias]
        encoded = await self.tokenizers().encode_parts("logit_bias", texts, parse_special=False)
        pairs = zip(encoded, options.text_bias.values(), strict=True)
        options.logit_bias |= {token: bias for tokens, bias in pairs for token in tokens}

    def _handle(self, reply: Reply, on_failure: Callable[[Role, str], None]) -> None:
        match reply:
            case StepText():
                now = time.monotonic()
                self.outages.heard.add(DETOKENIZER)
                self.tracker.on_step(reply, now)
                self._schedulers.on_step(reply, now)
            case Loading():
                self.readiness.on_loading(reply)
            case Joining():
                self.readiness.joining.add(reply.worker)
            case Ready():
                self.readiness.on_ready(reply)
            case Failed():
                on_failure(reply.role, reply.message)
            case Alive():
                self.outages.heard.add(reply.worker)
            case Tokenized() | Converted() | TooLong() | Refused():
                self._tokenizers.on_reply(reply)
            case _:
                self.calls.on_reply(reply)


def _check_system_prompt(num_tokens: int, engine: EngineInfo) -> None:
    if num_tokens >= engine.context_length:
        is_pool = engine.context_length == engine.num_pages * engine.page_size
        limit, flag = (
            ("KV pool", "--num-tokens") if is_pool else ("context", "--max-seq-len-override")
        )
        raise StartupError(
            f"--system-prompt-file has {num_tokens} tokens, which leaves no room for a chat in a "
            f"{limit} of {engine.context_length}; shorten it or raise {flag}"
        )

"""Has the tokenizer processes encode a request's prompts."""

import asyncio
import itertools

from ..ipc.channels import Sender
from ..ipc.prompts import Chat, Refused, Tokenize, Tokenized, TooLong
from .errors import ApiError
from .request import Prompts, prompt_field

Answer = Tokenized | TooLong | Refused


class Tokenizers:
    def __init__(self, senders: list[Sender]) -> None:
        self._backlog = dict.fromkeys(senders, 0)  # characters that each has yet to answer for
        self._waiting: dict[int, asyncio.Future[Answer | ApiError]] = {}
        self._ids = itertools.count()

    async def encode(self, prompts: Prompts, namespace: str, context_length: int) -> Tokenized:
        if isinstance(prompts, Chat):
            return await self._ask(Tokenize(next(self._ids), prompts, context_length, namespace))
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        message = Tokenize(next(self._ids), texts, context_length, namespace)
        encoded = iter((await self._ask(message)).prompts if texts else [])
        ids = [next(encoded) if isinstance(prompt, str) else prompt for prompt in prompts]
        return Tokenized(message.id, ids)

    def on_answer(self, id: int, answer: Answer | ApiError) -> None:
        future = self._waiting.get(id)
        if future is not None and not future.done():
            future.set_result(answer)

    def fail_all(self, error: ApiError) -> None:
        for id in self._waiting:
            self.on_answer(id, error)

    async def _ask(self, message: Tokenize) -> Tokenized:
        size = message.num_characters
        tokenizer = min(self._backlog, key=self._backlog.__getitem__)
        tokenizer.send(message)
        self._backlog[tokenizer] += size
        self._waiting[message.id] = asyncio.get_running_loop().create_future()
        try:
            answer = await self._waiting[message.id]
        finally:
            self._backlog[tokenizer] -= size
            del self._waiting[message.id]
        field = prompt_field(message.prompts)
        match answer:
            case Tokenized():
                return answer
            case TooLong():
                count = f"at least {answer.min_num_tokens} tokens"
                raise ApiError.too_long(field, count, message.context_length)
            case Refused():
                raise ApiError.invalid(answer.field or field, answer.message)
            case ApiError():
                raise answer

"""Has the tokenizer processes convert between text and tokens."""

import itertools

from msgspec.structs import replace

from ..ipc.channels import Sender
from ..ipc.prompts import (
    Chat,
    Decode,
    Encode,
    Refused,
    Render,
    Tokenize,
    Tokenized,
    TooLong,
    Transcribe,
    Transcribed,
)
from ..ipc.replies import ReplyRules
from .answers import Answers
from .errors import ApiError
from .request import Prompts, prompt_field

Answer = Tokenized | Transcribed | TooLong | Refused

# In characters or tokens. No context bounds these, and encoding takes over 100 bytes a character.
MAX_TRANSCRIBED = 2**20


class Tokenizers(Answers[Answer]):
    def __init__(self, senders: list[Sender]) -> None:
        super().__init__()
        self._backlog = dict.fromkeys(senders, 0)  # characters that each has yet to answer for
        self._ids = itertools.count()

    async def encode(
        self, prompts: Prompts, namespace: str, context_length: int, rules: ReplyRules | None
    ) -> Tokenized:
        if isinstance(prompts, Chat):
            return await self._tokenize(
                Tokenize(next(self._ids), prompts, context_length, namespace, rules)
            )
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        message = Tokenize(next(self._ids), texts, context_length, namespace, rules)
        has_work = texts or (rules and rules.output_format)
        answer = await self._tokenize(message) if has_work else Tokenized(message.id, [])
        encoded = iter(answer.prompts)
        ids = [next(encoded) if isinstance(prompt, str) else prompt for prompt in prompts]
        return replace(answer, prompts=ids)

    async def encode_parts(
        self,
        field: str,
        contents: list[list[str | int]],
        add_special: bool = False,
        parse_special: bool = True,
    ) -> list[list[int]]:
        message = Encode(next(self._ids), contents, add_special, parse_special)
        return (await self._transcribe(field, message)).tokens

    async def decode(self, field: str, tokens: list[int]) -> list[bytes]:
        return (await self._transcribe(field, Decode(next(self._ids), tokens))).pieces

    async def render(self, chat: Chat) -> str:
        return (await self._transcribe("messages", Render(next(self._ids), chat))).text

    async def _tokenize(self, message: Tokenize) -> Tokenized:
        field = prompt_field(message.prompts)
        answer = await self._ask(field, message, message.num_characters)
        if isinstance(answer, TooLong):
            count, limit = answer.min_num_tokens, message.context_length
            raise ApiError.too_long(field, count, limit, is_exact=False)
        assert isinstance(answer, Tokenized)
        return answer

    async def _transcribe(self, field: str, message: Transcribe) -> Transcribed:
        if (size := message.num_characters) > MAX_TRANSCRIBED:
            problem = f"it has over {MAX_TRANSCRIBED} characters or tokens; send it in parts"
            raise ApiError.invalid(field, problem)
        answer = await self._ask(field, message, size)
        assert isinstance(answer, Transcribed)
        return answer

    async def _ask(self, field: str, message: Tokenize | Transcribe, size: int) -> Answer:
        tokenizer = min(self._backlog, key=self._backlog.__getitem__)
        tokenizer.send(message)
        self._backlog[tokenizer] += size
        try:
            answer = await self.wait_for(message.id)
        finally:
            self._backlog[tokenizer] -= size
        if isinstance(answer, Refused):
            raise ApiError.invalid(answer.field or field, answer.message)
        return answer

"""Has the tokenizer processes convert between text and tokens."""

import asyncio
import itertools
from dataclasses import dataclass

from msgspec.structs import replace

from ...ipc.channels import Sender
from ...ipc.prompts import (
    Chat,
    Convert,
    Converted,
    Decode,
    EncodeText,
    PreparePrompt,
    PromptRefused,
    Render,
    Tokenized,
    TooLong,
    num_characters,
)
from ...ipc.replies import ReplyRules
from ..errors import ApiError
from .answers import MAX_CRASHES, PendingAnswers
from .request import Prompts, prompt_field

Answer = Tokenized | Converted | TooLong | PromptRefused

# In characters or tokens. No context bounds these, and encoding takes over 100 bytes a character.
MAX_TRANSCRIBED = 2**20


@dataclass(slots=True)
class _Job:
    message: PreparePrompt | Convert
    size: int
    is_suspect: bool = False  # a tokenizer has died while it had this job
    tokenizer: Sender | None = None  # None: it waits for one


class Tokenizers(PendingAnswers[Answer | None]):
    """Sends each job to the least busy tokenizer. The answer is None if that one dies."""

    def __init__(self, senders: list[Sender]) -> None:
        super().__init__()
        # Of those that are up: the characters that each has yet to answer for.
        self._loads = dict.fromkeys(senders, 0)
        self._ids = itertools.count()
        self._jobs: dict[int, _Job] = {}
        self._suspects = asyncio.Lock()

    def on_answer(self, answer: Answer) -> Sender | None:
        """Returns the tokenizer that has the job, if anyone still waits for it."""
        self.resolve(answer.id, answer)
        return job.tokenizer if (job := self._jobs.get(answer.id)) else None

    def has_work(self, tokenizer: Sender) -> bool:
        return any(job.tokenizer is tokenizer for job in self._jobs.values())

    def suspend(self, tokenizer: Sender) -> bool:
        """The tokenizer is gone. Returns whether it had a suspect's job and no other."""
        del self._loads[tokenizer]
        jobs = [job for job in self._jobs.values() if job.tokenizer is tokenizer]
        for job in jobs:
            job.tokenizer = None
            self.resolve(job.message.id, None)
        return len(jobs) == 1 and jobs[0].is_suspect

    def resume(self, tokenizer: Sender) -> None:
        self._loads[tokenizer] = 0
        for job in self._jobs.values():
            if job.tokenizer is None:
                self._send(job)

    async def encode(
        self, prompts: Prompts, namespace: str, context_length: int, rules: ReplyRules | None
    ) -> Tokenized:
        texts = prompts if isinstance(prompts, Chat) else [p for p in prompts if isinstance(p, str)]
        message = PreparePrompt(next(self._ids), texts, context_length, namespace, rules)
        has_work = texts or (rules and rules.output_format)
        answer = await self._tokenize(message) if has_work else Tokenized(message.id, [])
        if isinstance(prompts, Chat):
            return answer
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
        message = EncodeText(next(self._ids), contents, add_special, parse_special)
        return (await self._convert(field, message)).tokens

    async def decode(self, field: str, tokens: list[int]) -> list[bytes]:
        return (await self._convert(field, Decode(next(self._ids), tokens))).pieces

    async def render(self, chat: Chat) -> str:
        return (await self._convert("messages", Render(next(self._ids), chat))).text

    async def _tokenize(self, message: PreparePrompt) -> Tokenized:
        field = prompt_field(message.prompts)
        answer = await self._ask(field, message, num_characters(message))
        if isinstance(answer, TooLong):
            count, limit = answer.min_num_tokens, message.context_length
            raise ApiError.too_long(field, count, limit, is_exact=False)
        assert isinstance(answer, Tokenized)
        return answer

    async def _convert(self, field: str, message: Convert) -> Converted:
        if (size := num_characters(message)) > MAX_TRANSCRIBED:
            problem = f"it has over {MAX_TRANSCRIBED} characters or tokens; send it in parts"
            raise ApiError.invalid(field, problem)
        answer = await self._ask(field, message, size)
        assert isinstance(answer, Converted)
        return answer

    async def _ask(self, field: str, message: PreparePrompt | Convert, size: int) -> Answer:
        answer = await self._attempt(_Job(message, size))
        for _ in range(MAX_CRASHES - 1):
            if answer is None:
                async with self._suspects:  # one at a time, so that only the culprit is failed
                    answer = await self._attempt(_Job(message, size, is_suspect=True))
        if answer is None:
            raise ApiError(500, f"The tokenizer crashed {MAX_CRASHES} times during this request.")
        if isinstance(answer, PromptRefused):
            raise ApiError.invalid(answer.field or field, answer.message)
        return answer

    async def _attempt(self, job: _Job) -> Answer | None:
        self.check_open()
        self._jobs[job.message.id] = job
        try:
            if self._loads:
                self._send(job)
            return await self.wait_for(job.message.id)
        finally:
            del self._jobs[job.message.id]
            if job.tokenizer is not None:
                self._loads[job.tokenizer] -= job.size

    def _send(self, job: _Job) -> None:
        job.tokenizer = min(self._loads, key=self._loads.__getitem__)
        self._loads[job.tokenizer] += job.size
        job.tokenizer.send(job.message)

"""A tokenizer process: answers the frontend's texts and chats with token ids."""

import logging
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from msgspec import msgpack
from msgspec.structs import replace

from ..ipc.channels import Inbox
from ..ipc.errors import StartupError
from ..ipc.lifecycle import Ready, TextInfo
from ..ipc.prompts import Chat, Refused, Tokenize, Tokenized, TooLong, Transcribe
from .child import Child, run_child
from .replies.grammar import GrammarError, needs_grammar
from .replies.plan import plan_reply
from .text.chats import Chats, Parsers
from .text.encoder import Encoder
from .text.files import TextFiles
from .text.template import ChatTemplate
from .text.transcriber import NO_TEMPLATE, Transcriber

MAX_SHORT_CHARACTERS = 16_384  # about 10 ms of work
NUM_LONG_PROMPT_THREADS = 2
NUM_GRAMMAR_THREADS = 4  # a grammar's size says little of the time that it takes
# Encoding takes over 100 bytes of memory a character: too much to spend on a refusal's count.
MAX_COUNTED_CHARACTERS = 2**20

log = logging.getLogger(__name__)


class PromptEncoder:
    def __init__(
        self,
        encoder: Encoder,
        template: ChatTemplate | None,
        system_prompt: str | None = None,
        parsers: Parsers = ("auto", "auto"),
    ) -> None:
        self._encoder = encoder
        self.chats = Chats(encoder, template, system_prompt, parsers) if template else None

    def answer(self, request: Tokenize) -> Tokenized | TooLong | Refused:
        try:
            if isinstance(request.prompts, Chat):
                return self._tokenize_chat(request, request.prompts)
            return self._tokenize_texts(request, request.prompts)
        except GrammarError as error:
            return Refused(request.id, str(error), error.field)
        except Exception as error:  # a template is a program, and may raise anything
            return Refused(request.id, str(error) or type(error).__name__)

    def encode_system_prompt(self, text: str) -> list[int]:
        problem = "--system-prompt-file cannot be used"
        if self.chats is None:
            raise StartupError(f"{problem}: {NO_TEMPLATE}; give one with --chat-template")
        try:
            if self.chats.has_system_role():
                chat = Chat(messages=[{"role": "system", "content": text}])
                return self.chats.encode_prefix(chat, namespace=None)
            reason = "it drops the message"
        except Exception as error:
            reason = str(error)
        raise StartupError(f"{problem}: the chat template has no system role ({reason})")

    def _tokenize_texts(self, request: Tokenize, texts: list[str]) -> Tokenized | TooLong:
        if too_long := self._too_long(request, max(map(len, texts), default=0)):
            return too_long
        answer = Tokenized(request.id, [self._encoder.encode(t, request.namespace) for t in texts])
        if request.rules:
            _, answer.grammar = plan_reply(request.rules, [], None, None, self._encoder.token_id)
        return answer

    def _tokenize_chat(self, request: Tokenize, chat: Chat) -> Tokenized | TooLong:
        if self.chats is None:
            raise ValueError(
                f"{NO_TEMPLATE}; use /v1/completions, or start the server with --chat-template"
            )
        if chat.is_prefix:
            return self._too_long(request, request.num_characters) or Tokenized(
                request.id, [self.chats.encode_prefix(chat, request.namespace)]
            )
        text = self.chats.render(chat)
        if too_long := self._too_long(request, len(text)):
            return too_long
        ids = self._encoder.encode_chat(text, request.namespace)
        answer = Tokenized(request.id, [ids])
        if chat.breakpoints:
            head = self.chats.text_to_breakpoint(chat, text)
            answer.breakpoint = self._encoder.count_within(head, ids, request.namespace)
        if request.rules:
            syntax, reasoning = self.chats.tool_use.syntax, self.chats.reasoning_start(chat, text)
            answer.markup, answer.grammar = plan_reply(
                request.rules, chat.tools, syntax, reasoning, self._encoder.token_id
            )
        return answer

    def _too_long(self, request: Tokenize, num_characters: int) -> TooLong | None:
        if num_characters > MAX_COUNTED_CHARACTERS:
            min_num_tokens = num_characters // self._encoder.max_token_length
            if min_num_tokens >= request.context_length:
                return TooLong(request.id, min_num_tokens)
        return None


def main(child: Child) -> NoReturn:
    inbox: Inbox[Tokenize | Transcribe] = Inbox(
        child.directory, child.role.name, msgpack.Decoder(Tokenize | Transcribe)
    )
    settings = child.wait_for_settings()
    files = TextFiles(settings.engine)
    encoder = files.encoder()
    special_tokens = files.special_tokens()
    source = settings.chat_template or files.chat_template()
    template = ChatTemplate(source, special_tokens) if source else None
    parsers = settings.tool_call_parser, settings.reasoning_parser
    prompts = PromptEncoder(encoder, template, settings.system_prompt, parsers)
    defaults = files.defaults(encoder.token_id(special_tokens.get("eos_token", "")))
    ready = Ready(
        child.role.name,
        defaults=replace(defaults, **settings.defaults),
        text=TextInfo(
            chat_template=source or "",
            bos_token=special_tokens.get("bos_token", ""),
            eos_token=special_tokens.get("eos_token", ""),
            stated_defaults=frozenset(files.generation_config() | settings.defaults),
        ),
    )
    if settings.system_prompt:
        ready.system_prompt = prompts.encode_system_prompt(settings.system_prompt)
        if template and template.reads_clock:
            log.warning(
                "WARNING: the chat template writes the date, so chats may stop matching the pinned "
                "system prompt when it changes. To fix the date, edit a copy for --chat-template."
            )
    child.announce(ready)
    _serve(child, inbox, prompts, Transcriber(encoder, prompts.chats, files.tokenizer_json))


def _serve(
    child: Child,
    inbox: Inbox[Tokenize | Transcribe],
    prompts: PromptEncoder,
    transcriber: Transcriber,
) -> NoReturn:
    def answer(request: Tokenize | Transcribe) -> None:
        if isinstance(request, Tokenize):
            child.frontend.send(prompts.answer(request))
            return
        try:
            child.frontend.send(transcriber.answer(request))
        except Exception as error:  # a template may raise anything
            child.frontend.send(Refused(request.id, str(error) or type(error).__name__))

    # Long work steps aside, so that a short prompt never waits for it, nor any for a transcription.
    with (
        ThreadPoolExecutor(NUM_LONG_PROMPT_THREADS) as threads,
        ThreadPoolExecutor(NUM_GRAMMAR_THREADS) as compilers,
        ThreadPoolExecutor(1) as aside,
    ):
        while True:
            request = inbox.receive()
            is_long = request.num_characters > MAX_SHORT_CHARACTERS
            if isinstance(request, Tokenize) and _has_grammar(request):
                compilers.submit(answer, request)
            elif isinstance(request, Tokenize) and is_long:
                threads.submit(answer, request)
            elif is_long or transcriber.must_load_for(request):
                aside.submit(answer, request)
            else:
                answer(request)


def _has_grammar(request: Tokenize) -> bool:
    tools = request.prompts.tools if isinstance(request.prompts, Chat) else []
    return request.rules is not None and needs_grammar(request.rules, tools)


if __name__ == "__main__":
    run_child(main)

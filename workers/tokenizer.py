"""A tokenizer process: answers the frontend's texts and chats with token ids."""

import logging
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from msgspec import msgpack

from ..ipc.channels import Inbox
from ..ipc.errors import StartupError
from ..ipc.lifecycle import Ready
from ..ipc.prompts import Chat, Refused, Tokenize, Tokenized, TooLong
from .child import Child, run_child
from .text.chats import Chats, UnusedToolsError
from .text.encoder import Encoder
from .text.files import TextFiles
from .text.template import ChatTemplate

MAX_SHORT_CHARACTERS = 16_384  # about 10 ms of work
NUM_LONG_PROMPT_THREADS = 2
# Encoding takes over 100 bytes of memory a character: too much to spend on a refusal's count.
MAX_COUNTED_CHARACTERS = 2**20
NO_TEMPLATE = "this model has no chat template"

log = logging.getLogger(__name__)


class PromptEncoder:
    def __init__(
        self, encoder: Encoder, template: ChatTemplate | None, system_prompt: str | None = None
    ) -> None:
        self._encoder = encoder
        self._chats = Chats(encoder, template, system_prompt) if template else None

    def answer(self, request: Tokenize) -> Tokenized | TooLong | Refused:
        try:
            if isinstance(request.prompts, Chat):
                return self._tokenize_chat(request, request.prompts)
            return self._too_long(request, max(map(len, request.prompts))) or Tokenized(
                request.id, [self._encoder.encode(t, request.namespace) for t in request.prompts]
            )
        except UnusedToolsError as error:
            return Refused(request.id, str(error), "tools")
        except Exception as error:  # a template is a program, and may raise anything
            return Refused(request.id, str(error) or type(error).__name__)

    def encode_system_prompt(self, text: str) -> list[int]:
        problem = "--system-prompt-file cannot be used"
        if self._chats is None:
            raise StartupError(f"{problem}: {NO_TEMPLATE}; give one with --chat-template")
        try:
            if self._chats.has_system_role():
                chat = Chat(messages=[{"role": "system", "content": text}])
                return self._chats.encode_prefix(chat, namespace=None)
            reason = "it drops the message"
        except Exception as error:
            reason = str(error)
        raise StartupError(f"{problem}: the chat template has no system role ({reason})")

    def _tokenize_chat(self, request: Tokenize, chat: Chat) -> Tokenized | TooLong:
        if self._chats is None:
            raise ValueError(
                f"{NO_TEMPLATE}; use /v1/completions, or start the server with --chat-template"
            )
        if chat.is_prefix:
            return self._too_long(request, request.num_characters) or Tokenized(
                request.id, [self._chats.encode_prefix(chat, request.namespace)]
            )
        text = self._chats.render(chat)
        if too_long := self._too_long(request, len(text)):
            return too_long
        ids = self._encoder.encode_chat(text, request.namespace)
        if not chat.breakpoints:
            return Tokenized(request.id, [ids])
        head = self._chats.text_to_breakpoint(chat, text)
        return Tokenized(
            request.id, [ids], self._encoder.count_within(head, ids, request.namespace)
        )

    def _too_long(self, request: Tokenize, num_characters: int) -> TooLong | None:
        if num_characters > MAX_COUNTED_CHARACTERS:
            min_num_tokens = num_characters // self._encoder.max_token_length
            if min_num_tokens >= request.context_length:
                return TooLong(request.id, min_num_tokens)
        return None


def main(child: Child) -> NoReturn:
    inbox = Inbox(child.directory, child.role.name, msgpack.Decoder(Tokenize))
    settings = child.wait_for_settings()
    files = TextFiles(settings.engine)
    encoder = Encoder(files.tokenizer_json())
    special_tokens = files.special_tokens()
    source = settings.chat_template or files.chat_template()
    template = ChatTemplate(source, special_tokens) if source else None
    prompts = PromptEncoder(encoder, template, settings.system_prompt)
    defaults = files.defaults(encoder.token_id(special_tokens.get("eos_token", "")))
    ready = Ready(child.role.name, defaults=defaults, max_token_bytes=files.max_token_bytes())
    if settings.system_prompt:
        ready.system_prompt = prompts.encode_system_prompt(settings.system_prompt)
        if template and template.reads_clock:
            log.warning(
                "WARNING: the chat template writes the date, so chats may stop matching the pinned "
                "system prompt when it changes. To fix the date, edit a copy for --chat-template."
            )
    child.announce(ready)

    def answer(request: Tokenize) -> None:
        child.frontend.send(prompts.answer(request))

    # Long prompts step aside, so that a short one never waits for them.
    with ThreadPoolExecutor(NUM_LONG_PROMPT_THREADS) as threads:
        while True:
            request = inbox.receive()
            if request.num_characters <= MAX_SHORT_CHARACTERS:
                answer(request)
            else:
                threads.submit(answer, request)


if __name__ == "__main__":
    run_child(main)

"""A tokenizer process: answers the frontend's texts and chats with token ids."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

from msgspec import json, msgpack

from ..ipc.channels import Inbox
from ..ipc.lifecycle import Ready
from ..ipc.prompts import Chat, Refused, Tokenize, Tokenized, TooLong
from .child import Child, run_child
from .text.encoder import Encoder
from .text.files import TextFiles
from .text.template import ChatTemplate

MAX_SHORT_CHARACTERS = 16_384  # about 10 ms of work
NUM_LONG_PROMPT_THREADS = 2
# Encoding takes over 100 bytes of memory a character: too much to spend on a refusal's count.
MAX_COUNTED_CHARACTERS = 2**20


class PromptEncoder:
    def __init__(self, encoder: Encoder, template: ChatTemplate | None) -> None:
        self._encoder = encoder
        self._template = template

    def answer(self, request: Tokenize) -> Tokenized | TooLong | Refused:
        try:
            return self._tokenize(request)
        except Exception as error:  # a template is a program, and may raise anything
            return Refused(request.id, str(error) or type(error).__name__)

    def _tokenize(self, request: Tokenize) -> Tokenized | TooLong:
        prompts = request.prompts
        texts = [self._render(prompts)] if isinstance(prompts, Chat) else prompts
        longest = max(map(len, texts))
        if longest > MAX_COUNTED_CHARACTERS:
            min_num_tokens = longest // self._encoder.max_token_length
            if min_num_tokens >= request.context_length:
                return TooLong(request.id, min_num_tokens)
        encode = self._encoder.encode_chat if isinstance(prompts, Chat) else self._encoder.encode
        return Tokenized(request.id, [encode(text) for text in texts])

    def _render(self, chat: Chat) -> str:
        if self._template is None:
            raise ValueError(
                "this model has no chat template; "
                "use /v1/completions, or start the server with --chat-template"
            )
        messages = self._escape(chat.messages)
        variables = self._escape(json.decode(chat.variables))
        if chat.continue_final_message:
            return self._template.render_unfinished(messages, variables)
        return self._template.render(messages, variables, chat.add_generation_prompt)

    def _escape(self, value: Any) -> Any:
        """Only the template may write control tokens, so no string from the client can."""
        if isinstance(value, str):
            return self._encoder.escape(value)
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return value


def main(child: Child) -> NoReturn:
    inbox = Inbox(child.directory, child.role.name, msgpack.Decoder(Tokenize))
    settings = child.wait_for_settings()
    files = TextFiles(settings.engine)
    encoder = Encoder(files.tokenizer_json())
    special_tokens = files.special_tokens()
    source = settings.chat_template or files.chat_template()
    prompts = PromptEncoder(encoder, ChatTemplate(source, special_tokens) if source else None)
    defaults = files.defaults(encoder.token_id(special_tokens.get("eos_token", "")))
    child.announce(Ready(child.role.name, defaults=defaults))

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

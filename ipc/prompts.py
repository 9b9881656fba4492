"""Messages to and from a tokenizer. Each `Tokenize` gets exactly one of the three answers."""

from msgspec import Struct


class Chat(Struct, kw_only=True):
    messages: list[dict[str, str]]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # The client's own template variables stay JSON, which has no limit on the size of a number.
    variables: bytes = b"{}"
    tools: bytes | None = None  # JSON too
    breakpoints: list[tuple[int, int]] = []  # a message's index, and an offset in its content
    is_prefix: bool = False  # encode just what every conversation that continues it begins with


class Tokenize(Struct, tag=True):
    id: int
    prompts: list[str] | Chat
    context_length: int
    namespace: str = ""  # as in `CacheOptions`

    @property
    def num_characters(self) -> int:
        if isinstance(self.prompts, Chat):
            texts = (text for message in self.prompts.messages for text in message.values())
            return sum(map(len, [*texts, self.prompts.variables, self.prompts.tools or b""]))
        return sum(map(len, self.prompts))


class Tokenized(Struct, tag=True):
    id: int
    prompts: list[list[int]]
    breakpoint: int | None = None  # the number of tokens ahead of a chat's furthest one


class TooLong(Struct, tag=True):
    """A prompt is so far beyond the context that it was not worth encoding."""

    id: int
    min_num_tokens: int


class Refused(Struct, tag=True):
    id: int
    message: str
    field: str | None = None  # the one at fault, if it is not the prompt

"""Decides which tokens each part of a chat may not spell."""

from collections.abc import Callable
from typing import Any

from ...ipc.prompts import Message
from ..tokens.encoder import Encoder

ASSISTANTS_FIELDS = ("content", "reasoning_content")


class Escaping:
    """Only the template writes control tokens. Only it and the assistant write markup."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._strict = encoder.hide(())

    def set_markup(self, spellings: set[str], deleted: set[str]) -> None:
        self._strict = self._encoder.hide(spellings, deleted)

    def text(self, value: Any) -> Any:
        return _each_string(self._strict.escape, value)

    def schema(self, value: Any) -> Any:
        """Some templates, such as Qwen3-Coder's, write a schema's keys as tags."""
        return _each_string(self._strict.escape_name, value)

    def reply(self, value: Any) -> Any:
        """What the model wrote keeps its markup, and so the tokens that the cache holds."""
        return _each_string(self._encoder.escape, value)

    def message(self, message: Message) -> dict[str, Any]:
        """Its calls are left as they are."""
        own = ASSISTANTS_FIELDS if message["role"] == "assistant" else ()
        return {key: (self.reply if key in own else self.text)(v) for key, v in message.items()}


def _each_string(escape: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, list):
        return [_each_string(escape, item) for item in value]
    if isinstance(value, dict):
        return {escape(key): _each_string(escape, item) for key, item in value.items()}
    return value

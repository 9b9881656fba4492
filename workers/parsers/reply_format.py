"""What a family of models must say about the markup in its replies."""

import secrets
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ...ipc.replies import ReplyFormatName
from .lark import Lark, Tools
from .reasoning import ThinkBlock
from .scanner import Wait
from .tool_calls import CallReader


class Arguments(dict[str, Any]):
    """A call's arguments, which print as the model spelled them so that the cache is hit."""

    def __init__(self, values: dict[str, Any], source: str) -> None:
        super().__init__(values)
        self._source = source

    def __str__(self) -> str:
        return self._source


class ReplyFormat(ABC):
    """One family's markers for reasoning and tool calls, with their parser and their grammar."""

    name: ClassVar[ReplyFormatName]  # as --tool-call-parser spells it
    think: ClassVar[ThinkBlock] = ThinkBlock("<think>", "</think>")
    openers: ClassVar[tuple[str, ...]]  # each of which begins a call amid text
    other_markers: ClassVar[tuple[str, ...]] = ()  # of calls; they may be control tokens as well
    may_start_bare: ClassVar[bool] = False  # a call needs no opener at the start of a reply
    needs_types: ClassVar[bool] = False  # to turn what the model writes into JSON
    # A regex that tells this family by how its chat template writes the call `probe(key=...)`.
    signature: ClassVar[str]

    @property
    def markers(self) -> tuple[str, ...]:
        return self.think + self.openers + self.other_markers

    @abstractmethod
    def read_calls(self, reader: CallReader, opener: str) -> Wait[None]:
        """Parses the calls that follow an opener. What is left uncommitted counts as text."""

    @abstractmethod
    def write_call(self, name: str, arguments: Arguments) -> str:
        """Spells a call, for a chat template that cannot."""

    @abstractmethod
    def call_rules(self, lark: Lark, tools: Tools, is_parallel: bool) -> dict[str, str]:
        """For each opener, the grammar of what must follow it to the end of the reply."""

    def make_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def spell_id(self, id: str) -> str:
        """A call's id from the client, in the form that the chat template accepts."""
        return id

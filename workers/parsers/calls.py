"""What the syntaxes of tool calls have in common."""

import json
import secrets
import string
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ...ipc.replies import ArgumentsPart, CallPart, CallSyntaxName, Part, TextPart
from ..chat.template import Arguments
from .lark import Lark, Schema
from .scanner import WHITESPACE, Scanner, Wait

ID_CHARACTERS = string.ascii_letters + string.digits
ARGUMENT_KEYS = ("arguments", "parameters")

Tools = dict[str, Schema | None]  # the arguments that each may be given; None: any


class CallSyntax(ABC):
    """One way to write calls. It is read from replies, written into prompts, and enforced."""

    name: ClassVar[CallSyntaxName]
    openers: ClassVar[tuple[str, ...]]  # each of which begins a call amid text
    other_markers: ClassVar[tuple[str, ...]] = ()  # which may be control tokens as well
    may_start_bare: ClassVar[bool] = False  # a call needs no opener at the start of a reply
    needs_types: ClassVar[bool] = False  # to turn what the model writes into JSON
    sample: ClassVar[str]  # a regex for a template's call of `probe` with the argument `key`

    @abstractmethod
    def read(self, reader: "CallReader", opener: str) -> Wait[None]:
        """The calls that follow an opener. What is left uncommitted counts as text."""

    @abstractmethod
    def write(self, name: str, arguments: Arguments) -> str:
        """A call, for the generic tool prompt."""

    @abstractmethod
    def rules(self, lark: Lark, tools: Tools, is_parallel: bool) -> dict[str, str]:
        """For each opener, what must follow it to the end of the reply."""

    def make_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def spell_id(self, id: str) -> str:
        """As the template needs it."""
        return id


class CallReader(Scanner):
    """Splits an answer into text and calls. Whatever is not understood stays text."""

    def __init__(
        self, syntax: CallSyntax, tools: dict[str, dict[str, list[str]]], parts: list[Part]
    ) -> None:
        super().__init__()
        self.tools = tools
        self.num_calls = 0
        self.is_whole = False  # the latest call
        self._syntax = syntax
        self._parts = parts

    def read(self) -> Wait[None]:
        syntax = self._syntax
        if syntax.may_start_bare:
            yield from self._read_calls("")
        while opener := (yield from self.copy_until(syntax.openers, self._add_text, WHITESPACE)):
            yield from self._read_calls(opener)

    def begin(self, name: str) -> None:
        self.commit()
        self._parts.append(CallPart(self.num_calls, self._syntax.make_id(), name))
        self.num_calls += 1
        self.is_whole = False

    def add_arguments(self, text: str) -> None:
        if text:
            self._parts.append(ArgumentsPart(self.num_calls - 1, text))

    def drop(self, literal: str) -> Wait[bool]:
        """Takes it for good, if it comes next."""
        if is_there := (yield from self.take(literal)):
            self.commit()
        return is_there

    def read_object(self, must_be_known: bool = False) -> Wait[bool]:
        """A call as a JSON object, with its keys in any order. Returns whether one began."""
        name, arguments, num_calls = None, None, self.num_calls
        separator = "{"
        while (yield from self.take(separator)):
            key, separator = (yield from self._take_json()), ","
            if not (yield from self.take(":")):
                break
            yield from self.take_all()
            if key in ARGUMENT_KEYS and self.num_calls == num_calls:
                if name and (yield from self.peek()) == "{":
                    yield from self.stream_call(name)
                    continue
                # Ahead of the name, in a string or null: none of these can be streamed.
                arguments = (
                    "{}" if (yield from self.take("null")) else (yield from self._take_json())
                )
                if arguments is None:
                    break
            elif key == "name" and name is None:
                name = yield from self._take_json()
                if not name or (must_be_known and name not in self.tools):
                    return False
            elif key not in ("id", "type") or (yield from self._take_json()) is None:
                break
            if self.num_calls > num_calls:
                self.commit()
        else:
            if self.num_calls > num_calls:
                yield from self.drop("}")
            elif name and ((yield from self.take("}")) or arguments):
                self.begin(name)
                self.add_arguments(arguments or "{}")
                self.is_whole = True
        return self.num_calls > num_calls

    def stream_call(self, name: str) -> Wait[None]:
        """Its arguments come next, as JSON."""
        self.begin(name)
        self.is_whole = yield from self.copy_json(self.add_arguments)
        self.commit()

    def _take_json(self) -> Wait[Any]:
        """A string's value, or an object's text. None for anything else."""
        pieces: list[str] = []
        yield from self.take_all()
        if not (yield from self.copy_json(pieces.append)):
            return None
        if not (text := "".join(pieces)).startswith('"'):
            return text
        try:
            return json.loads(text).encode().decode()  # half a surrogate pair could not be sent
        except ValueError:
            return None

    def _read_calls(self, opener: str) -> Wait[None]:
        num_calls, after_opener = self.num_calls, self.position
        yield from self._syntax.read(self, opener)
        if self.num_calls == num_calls:
            self.position = after_opener
            self._add_text(self.commit())
            return
        self.rewind()
        yield from self.take_all()
        if (yield from self.peek()):  # or else the whitespace only ends the reply
            self.rewind()

    def _add_text(self, text: str) -> None:
        if text:
            self._parts.append(TextPart(text))

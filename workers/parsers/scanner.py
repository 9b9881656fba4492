"""Lets a parser read text that is still arriving as if it had all of it.

A parser is a generator, which yields whenever it needs more text. It decides only on what it has
waited for, so its result cannot depend on where the text was cut.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from .stops import first_possible_start

WHITESPACE = " \t\r\n"

Result = TypeVar("Result")
Wait = Generator[None, None, Result]
Emit = Callable[[str], object]


class Scanner:
    """What was read since the last `commit` can be read again after `rewind`."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.is_over = False  # no more text will come

    def commit(self) -> str:
        """Returns what was read."""
        read, self.text = self.text[: self.position], self.text[self.position :]
        self.position = 0
        return read

    def rewind(self) -> None:
        self.position = 0

    def peek(self) -> Wait[str]:
        """The next character, or none at the end."""
        while self.position == len(self.text) and not self.is_over:
            yield
        return self.text[self.position : self.position + 1]

    def take_all(self, characters: str = WHITESPACE) -> Wait[str]:
        start = self.position
        while (character := (yield from self.peek())) and character in characters:
            self.position += 1
        return self.text[start : self.position]

    def take(self, literal: str, after: str = WHITESPACE) -> Wait[bool]:
        """Reads nothing unless the literal comes next, after any of those characters."""
        start = self.position
        yield from self.take_all(after)
        for character in literal:
            if (yield from self.peek()) != character:
                self.position = start
                return False
            self.position += 1
        return True

    def comes_next(self, *literals: str) -> Wait[bool]:
        """Whether one of them could be taken. Reads nothing."""
        start = self.position
        for literal in literals:
            if (yield from self.take(literal)):
                self.position = start
                return True
        return False

    def take_until(self, ends: str) -> Wait[str]:
        """All that is ahead of any of those characters."""
        start = self.position
        while (character := (yield from self.peek())) and character not in ends:
            self.position += 1
        return self.text[start : self.position]

    def take_line_until(self, end: str) -> Wait[str | None]:
        """The text ahead of that character, if it stands on this line."""
        start = self.position
        while (character := (yield from self.peek())) not in ("", "\n"):
            self.position += 1
            if character == end:
                return self.text[start : self.position - 1]
        return None

    def copy_until(
        self, markers: tuple[str, ...], emit: Emit, padding: str = ""
    ) -> Wait[str | None]:
        """Emits and commits all that is ahead of a marker and its padding, then reads those."""
        self.commit()
        while True:
            text = self.text
            found = [(start, marker) for marker in markers if (start := text.find(marker)) >= 0]
            if self.is_over and not found:
                self.position = len(text)
                emit(self.commit())
                return None
            start, marker = min(found) if found else (first_possible_start(text, markers), "")
            self.position = len(text[:start].rstrip(padding))
            emit(shown := self.commit())
            if marker:
                self.position = start + len(marker) - len(shown)
                return marker
            yield

    def copy_json(self, emit: Emit) -> Wait[bool]:
        """Emits an object, array or string as it comes. False if it breaks off, or is none."""
        if (yield from self.peek()) not in ("{", "[", '"'):
            return False
        depth, is_quoted, is_escaped = 0, False, False
        while (yield from self.peek()):
            start = self.position
            for character in self.text[start:]:
                if is_quoted:
                    is_quoted = is_escaped or character != '"'
                    is_escaped = character == "\\" and not is_escaped
                elif character == "<":  # a closing tag, though the JSON is not over
                    emit(self.text[start : self.position])
                    return False
                else:
                    is_quoted = character == '"'
                    depth += (character in "{[") - (character in "}]")
                self.position += 1
                if not depth and not is_quoted:
                    emit(self.text[start : self.position])
                    return True
            emit(self.text[start:])
        return False

"""Hides tokens that a client's text spells, so that they are encoded as plain text.

A mark inside a spelling hides it from the tokenizer, and from a chat template that looks for it.
The tokenizer deletes the mark once it has found the added tokens.
"""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterable

from .table import any_of


class Escaper:
    def __init__(self, mark: str, spellings: Iterable[str], deleted: Collection[str] = ()) -> None:
        """`deleted` are words that a template takes out, which joins the text around them."""
        self._mark = mark
        self._spellings = sorted({text for text in spellings if text[1:]})
        self._start = any_of(self._spellings, only_first=True)
        self._longest_head = max(map(len, self._spellings), default=1) - 1
        self._firsts = {text[0] for text in self._spellings}
        self._deleted = deleted
        other_first = f"(?!{any_of(deleted).pattern}){any_of(self._firsts).pattern}"
        self._any_start = re.compile(f"{self._start.pattern}|{other_first}")
        tags = (re.fullmatch("</?([^>]+)>", text) for text in self._spellings)
        self._tag_names = {tag[1] for tag in tags if tag}

    def escape(self, text: str) -> str:
        """Marks the start of a spelling at the text's end too: the next text could complete it."""
        starts = self._any_start if any(word in text for word in self._deleted) else self._start
        text = starts.sub(rf"\g<0>{self._mark}", text)
        end = len(text.rstrip())
        earliest = max(end - self._longest_head, 0)
        if self._firsts.isdisjoint(text[earliest:end]):
            return text
        for start in reversed(range(earliest, end)):
            if text[start] in self._firsts and self._is_head(text[start:end]):
                return text[: start + 1] + self._mark + text[start + 1 :]
        return text

    def escape_name(self, text: str) -> str:
        """For a text that a template may put between angle brackets, as a tag of its own."""
        respelled = self._respell(text)
        if respelled != text and self._mark in self.escape(respelled):
            escaped = self._any_start.sub(rf"\g<0>{self._mark}", text)
        else:
            escaped = self.escape(text)
        name, bracket, rest = escaped.partition(">")
        is_tag = any(n.removeprefix("/") in self._tag_names for n in (name, self._respell(name)))
        return name + (self._mark if is_tag else "") + bracket + rest

    def _respell(self, name: str) -> str:
        """As some of Qwen3-Coder's templates do, to make a tag's name of a key."""
        for word in self._deleted:
            name = name.replace(word, "")
        return name.replace("-", "_").replace(" ", "_")

    def _is_head(self, text: str) -> bool:
        after = bisect_right(self._spellings, text)
        return after < len(self._spellings) and self._spellings[after].startswith(text)


def other_marks(mark: str, spellings: Collection[str]) -> str:
    """A regex for the marks that hide none of these spellings."""
    tests = (f"(?!{re.escape(text[1:])})(?<!{re.escape(text[:-1])}{mark})" for text in spellings)
    return mark + "".join(tests)

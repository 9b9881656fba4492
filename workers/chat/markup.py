"""Finds the spellings that a chat template, or the replies to it, use as markup."""

import re
from collections.abc import Iterable

from ..tokens.table import is_tag
from .generic_tools import RESULT_TAGS
from .tool_use import ToolAdapter

_DELETION = re.compile(r"""replace\(\s*['"]([^'"\\]+)['"]\s*,\s*(?:''|"")\s*\)""")


def find_markup(adapters: Iterable[ToolAdapter], added_tokens: list[str]) -> set[str]:
    """Other added tokens, such as Gemma's runs of spaces and its HTML tags, are ordinary words."""
    markup = set(RESULT_TAGS)
    for adapter in adapters:
        markup.update(adapter.format.markers)
        written = adapter.template.source + adapter.sample  # a template may piece a tag together
        markup.update(token for token in added_tokens if is_tag(token) and token in written)
    opening = set(map(_opening_tag, markup))
    return markup | {token for token in added_tokens if _opening_tag(token) in opening}


def find_deleted_words(adapters: Iterable[ToolAdapter]) -> set[str]:
    """What the templates take out of a text, as SmolLM3's does with `/no_think`."""
    return {word for each in adapters for word in _DELETION.findall(each.template.source)}


def _opening_tag(tag: str) -> str:
    return re.sub(r"^([<\[])/", r"\1", tag)

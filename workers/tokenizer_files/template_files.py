"""Finds the source of a model's chat templates."""

import contextlib
from typing import NamedTuple

import msgspec
from msgspec import Struct

from .documents import Documents


class TemplateSources(NamedTuple):
    default: str | None = None
    tool_use: str | None = None  # in its place, for a chat that has tools


class _Named(Struct):
    name: str
    template: str


class _Holder(Struct):
    """A tokenizer_config.json or a chat_template.json."""

    chat_template: str | list[_Named] | dict[str, str | None] | None = None

    def sources(self) -> TemplateSources:
        held = self.chat_template
        if isinstance(held, list):
            held = {entry.name: entry.template for entry in held}
        if isinstance(held, dict):
            return TemplateSources(held.get("default"), held.get("tool_use"))
        return TemplateSources(held)


def read_templates(documents: Documents) -> TemplateSources:
    """A default template in a Jinja file takes the place of all the templates in a JSON file."""
    names = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
    default, tool_use = (documents.text(name) if documents.has(name) else None for name in names)
    found = unpack(default) if default else TemplateSources()
    for name in ("tokenizer_config.json", "chat_template.json"):
        if not any(found):
            found = documents.convert(name, documents.object(name), _Holder).sources()
    return TemplateSources(found.default, tool_use or found.tool_use)


def unpack(text: str) -> TemplateSources:
    """The templates in a file's text, which is Jinja, or JSON with a `chat_template`."""
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        if any(sources := msgspec.json.decode(text, type=_Holder).sources()):
            return sources
    return TemplateSources(text)

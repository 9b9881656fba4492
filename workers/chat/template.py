"""Renders a conversation with a Hugging Face chat template, in Jinja's sandbox."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser

from ...ipc.errors import StartupError
from ..parsers.reply_format import Arguments
from ..tokens.encoder import new_mark
from .sandbox import Sandbox, render


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    if isinstance(value, Arguments):
        return str(value)
    if isinstance(value, dict) and isinstance(value.get("arguments"), Arguments):
        return "{" + ", ".join(f"{_to_json(k)}: {_to_json(v)}" for k, v in value.items()) + "}"
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        helpers = {
            "raise_exception": _raise_exception,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
            "tools": None,
            "documents": None,
        }
        try:
            self._template = environment.load(source, helpers | special_tokens)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"the chat template is not valid at line {error.lineno}: {error.message}"
            ) from None
        self._knows_developer = "'developer'" in source or '"developer"' in source
        self.reads_clock = "strftime_now" in source
        self.source = source

    def render(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], add_generation_prompt: bool
    ) -> str:
        if not self._knows_developer:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        ours = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        return render(self._template, variables | ours)

    def render_unfinished(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        """Renders up to the end of the last message's text, for the model to continue."""
        mark = new_mark()
        content, ending = messages[-1]["content"], f"{mark} "
        more = [{"type": "text", "text": ending}] if isinstance(content, list) else ending
        last = messages[-1] | {"content": content + more}
        rendered = self.render([*messages[:-1], last], variables, add_generation_prompt=False)
        text, found, rest = rendered.rpartition(mark)
        if not found:
            raise ValueError("the chat template drops the message that is to be continued")
        # A template that trimmed the space after the mark would have trimmed the message too.
        return text if rest.startswith(" ") else text.rstrip()

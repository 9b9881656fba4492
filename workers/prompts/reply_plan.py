"""Decides how a reply is to be read, and what it must match."""

from collections.abc import Callable

from msgspec import json

from ...ipc.prompts import Tool
from ...ipc.replies import Markup, ReasoningStart, ReplyRules
from ...ipc.sampling import Grammar
from ..grammar.build import Order, needs_grammar
from ..grammar.isolation import make_grammar_apart
from ..parsers.calls import CallSyntax
from ..parsers.families import SYNTAXES
from ..parsers.parameters import parameter_types
from ..parsers.reasoning import CLOSE, OPEN


def plan_reply(
    rules: ReplyRules,
    tools: list[Tool],
    syntax: CallSyntax | None,
    reasoning: ReasoningStart | None,
    token_id: Callable[[str], int | None],
) -> tuple[Markup | None, Grammar | None]:
    """Plain text has neither. Raises `GrammarError`."""
    if not tools or rules.tool_choice == "none":
        tools, syntax = [], None
    markup = Markup(
        reasoning=reasoning if rules.splits_reasoning else None,
        calls=syntax.name if syntax else None,
        tools={
            tool.name: parameter_types(json.decode(tool.parameters))
            if tool.parameters and syntax and syntax.needs_types
            else {}
            for tool in tools
        },
    )
    grammar = None
    if needs_grammar(rules, tools):
        markers = (OPEN, CLOSE, *(syntax.openers + syntax.other_markers if syntax else ()))
        index = SYNTAXES.index(syntax) if syntax else None
        token_ids = {marker: token_id(marker) for marker in markers}
        grammar = make_grammar_apart(Order(rules, tools, index, reasoning, token_ids))
    return markup if markup.reasoning or markup.calls else None, grammar

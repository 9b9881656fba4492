"""Decides how a reply is to be read, and what it must match."""

from collections.abc import Callable

from msgspec import json

from ...ipc.prompts import Tool
from ...ipc.replies import Markup, ReasoningStart, ReplyRules
from ...ipc.sampling import Grammar
from .calls import CallSyntax
from .grammar import make_grammar, needs_grammar
from .parameters import parameter_types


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
    is_bound = needs_grammar(rules, tools)
    grammar = make_grammar(rules, tools, syntax, reasoning, token_id) if is_bound else None
    return markup if markup.reasoning or markup.calls else None, grammar

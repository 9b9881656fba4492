"""Checks a request's tools, and its choice among them."""

import re

from ...ipc.prompts import Chat, Tool
from ..errors import ApiError
from ..limits import MAX_TOOL_NAME_CHARACTERS, MAX_TOOLS
from .request import Request

# Wider than OpenAI's, since MCP servers' names are. Every call syntax can write these unescaped.
TOOL_NAME = re.compile(rf"[A-Za-z0-9_.:/-]{{1,{MAX_TOOL_NAME_CHARACTERS}}}")


def check_tools(tools: list[Tool]) -> None:
    if len(tools) > MAX_TOOLS:
        raise ApiError.invalid("tools", f"there are {len(tools)}, and the most is {MAX_TOOLS}")
    seen = set()
    for tool in tools:
        if not TOOL_NAME.fullmatch(tool.name):
            rule = f"1 to {MAX_TOOL_NAME_CHARACTERS} letters, digits and _.:/-"
            raise ApiError.invalid("tools", f"the name {tool.name[:40]!r} is not {rule}")
        if tool.name in seen:
            raise ApiError.invalid("tools", f"two are named {tool.name!r}")
        seen.add(tool.name)


def check_tool_choice(request: Request) -> None:
    rules, prompts = request.rules, request.prompts
    if rules.tool_choice != "required":
        return
    names = [tool.name for tool in prompts.tools] if isinstance(prompts, Chat) else []
    if not names:
        raise ApiError.invalid("tool_choice", "it asks for a call, but there are no tools")
    if rules.tool_name is not None and rules.tool_name not in names:
        raise ApiError.invalid("tool_choice", f"no tool is named {rules.tool_name[:40]!r}")

"""The request fields about tools, with the rules that they set for a reply."""

import json
from typing import Literal

import msgspec
from msgspec import Struct

from ....ipc.prompts import Tool
from ....ipc.replies import ReplyRules
from ...errors import ApiError
from ...http.wire import Json, convert
from ..common.fields import required
from ..common.formats import parse_output_format


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(Struct):
    type: str = "function"
    function: _Function | None = None


class _Tools(Struct):
    tools: list[_Tool] = []


class _Choosing(Struct):
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"  # llama.cpp's


class _Called(Struct):
    name: str
    arguments: str | Json | None = None

    @property
    def arguments_text(self) -> str:
        if isinstance(self.arguments, dict):
            return json.dumps(self.arguments, ensure_ascii=False)
        return self.arguments or ""


class PastCall(Struct):
    """A tool call in an assistant's message."""

    function: _Called
    id: str | None = None


def parse_tools(fields: Json) -> list[Tool]:
    tools = []
    for index, tool in enumerate(convert(fields, _Tools).tools):
        function = _function_of(tool, f"tools[{index}]")
        schema = None if function.parameters is None else msgspec.json.encode(function.parameters)
        tools.append(Tool(function.name, function.description, schema, bool(function.strict)))
    return tools


def parse_rules(fields: Json) -> ReplyRules:
    body = convert(fields, _Choosing)
    choice = body.tool_choice
    return ReplyRules(
        tool_choice="required" if isinstance(choice, _Tool) else choice,
        tool_name=_function_of(choice, "tool_choice").name if isinstance(choice, _Tool) else None,
        parallel_tool_calls=body.parallel_tool_calls,
        output_format=parse_output_format(fields),
        splits_reasoning=body.reasoning_format != "none",
    )


def _function_of(tool: _Tool, field: str) -> _Function:
    if tool.type != "function":
        problem = f"only 'function' is supported, not {tool.type[:40]!r}"
        raise ApiError.invalid(f"{field}.type", problem)
    return required(tool.function, f"{field}.function")

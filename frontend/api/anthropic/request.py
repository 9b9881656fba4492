"""Reads the body of /v1/messages."""

import json
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ....ipc.prompts import Chat, Tool
from ....ipc.replies import OutputFormat, ReplyRules
from ...client.request import Count, ReasoningEffort, Request, Share, StopStrings
from ...errors import ApiError
from ...http.tenants import Tenant
from ...http.wire import Json, convert
from ..common.blocks import parse_sampling
from ..common.caching import parse_caching, parse_caller
from ..common.fields import Unsupported, refuse_unless, required
from ..common.turns import Turns
from .history import CacheControl, MessageHistory

UNSUPPORTED: Unsupported = {
    "mcp_servers": ([],),
    "container": (),
    "compaction": (),
    "thread": (),
    "resumption": (),
}


class _Tool(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    cache_control: CacheControl | None = None


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    display: Literal["summarized", "omitted"] | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct):
    effort: ReasoningEffort | None = None
    format: _Format | None = None
    task_budget: Any = None


class _Edit(Struct):
    type: str
    keep: Any = None


class _ContextManagement(Struct):
    edits: list[_Edit] = []


class _Prompting(Struct):
    tools: list[_Tool] = []
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    cache_control: CacheControl | None = None
    context_management: _ContextManagement | None = None


class _ToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Metadata(Struct, frozen=True):
    user_id: str | None = None


class _Body(Struct):
    max_tokens: Count
    temperature: Share | None = None
    stop_sequences: StopStrings = ()
    tool_choice: _ToolChoice = _ToolChoice("auto")
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # its older place
    metadata: _Metadata = _Metadata()


def parse_message(fields: Json, tenant: Tenant) -> Request:
    options = parse_sampling(fields, UNSUPPORTED)
    chat, body = parse_conversation(fields), convert(fields, _Body)
    options.stop = body.stop_sequences or options.stop
    rules = _rules(body)
    if rules.output_format and chat.continue_final_message:
        problem = "it cannot be met by a reply that the last message has begun"
        raise ApiError.invalid(rules.output_format.field, problem)
    return Request(
        prompts=chat,
        options=options,
        caller=parse_caller({"user": body.metadata.user_id or ""} | fields, tenant),
        caching=parse_caching(fields),
        rules=rules,
    )


def parse_conversation(fields: Json) -> Chat:
    body, turns = convert(fields, _Prompting), Turns()
    _check_edits(body.context_management or _ContextManagement())
    tools = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools)]
    if any(tool.cache_control for tool in body.tools):
        turns.mark()
    convert(fields, MessageHistory).add_to(turns)
    if body.cache_control:
        turns.mark()
    if not (messages := turns.messages()):
        raise ApiError.invalid("messages", "they hold nothing that the model can read")
    if messages[-1].get("tool_calls"):
        raise ApiError.invalid("messages", "the last one has a tool_use, but no result follows")
    return Chat(
        messages=messages,
        tools=tools,
        thinking=body.thinking is not None and body.thinking.type != "disabled",
        reasoning_effort=body.output_config.effort if body.output_config else None,
        continue_final_message=messages[-1]["role"] == "assistant",
        breakpoints=turns.breakpoints()[-1:],
        hints=turns.breakpoints(),
    )


def omits_thinking(fields: Json) -> bool:
    thinking = convert(fields, _Prompting).thinking
    return thinking is not None and thinking.display == "omitted"


def _check_edits(management: _ContextManagement) -> None:
    for index, edit in enumerate(management.edits):
        keeps_all = edit.keep in ("all", {"type": "all"})
        if not (edit.type.startswith("clear_thinking") and keeps_all):
            problem = "this server edits no history; shorten the messages in the client"
            raise ApiError.invalid(f"context_management.edits[{index}]", problem)


def _tool(tool: _Tool, field: str) -> Tool:
    if tool.type is not None and tool.type != "custom":
        problem = f"{tool.type[:40]!r} is not supported, only tools with an input_schema"
        raise ApiError.invalid(f"{field}.type", problem)
    refuse_unless(f"{field}.defer_loading", bool(tool.defer_loading), (False,))
    description = tool.description
    if tool.input_examples:
        examples = json.dumps(tool.input_examples, ensure_ascii=False)
        description = f"{description or ''}\nExample inputs: {examples}".lstrip()
    schema = msgspec.json.encode(required(tool.input_schema, f"{field}.input_schema"))
    return Tool(required(tool.name, f"{field}.name"), description, schema, bool(tool.strict))


def _rules(body: _Body) -> ReplyRules:
    choice, config = body.tool_choice, body.output_config or _OutputConfig()
    refuse_unless("output_config.task_budget", config.task_budget, (None,))
    output_format = None
    if format := config.format or body.output_format:
        field = "output_config.format" if config.format else "output_format"
        source = msgspec.json.encode(format.schema).decode()
        output_format = OutputFormat("json_schema", source, field)
    return ReplyRules(
        tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
        tool_name=required(choice.name, "tool_choice.name") if choice.type == "tool" else None,
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        output_format=output_format,
    )

"""Reads the body of /v1/chat/completions."""

from itertools import accumulate
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, json

from ....ipc.prompts import Chat, Message, ToolCall
from ...client.request import ReasoningEffort, Request
from ...errors import ApiError
from ...http.tenants import Tenant
from ...http.wire import Json, convert
from ...limits import MAX_MESSAGES
from ..common.caching import parse_caller, parse_chat_caching
from ..common.fields import NumAlternatives, parse_options, refuse_unless, required
from .tools import PastCall, parse_rules, parse_tools

RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")


class _Breakpoint(Struct):
    mode: Literal["explicit"]


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    prompt_cache_breakpoint: _Breakpoint | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it
    tool_calls: list[PastCall] | None = None
    function_call: Any = None
    audio: Any = None
    prompt_cache_breakpoint: Any = None


class _Conversation(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    chat_template_kwargs: Json = {}
    reasoning_effort: ReasoningEffort | None = None


class _Body(Struct):
    logprobs: bool = False
    top_logprobs: NumAlternatives = 0
    n_probs: NumAlternatives = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    echo: bool = False


def parse_chat(fields: Json, tenant: Tenant) -> Request:
    chat, body, options = parse_conversation(fields), convert(fields, _Body), parse_options(fields)
    refuse_unless("echo", body.echo, (False,))
    if body.top_logprobs and not body.logprobs:
        raise ApiError.invalid("top_logprobs", "it needs logprobs to be true")
    if body.continue_final_message and body.add_generation_prompt:
        raise ApiError.invalid("continue_final_message", "add_generation_prompt is true as well")
    chat.add_generation_prompt = body.add_generation_prompt is not False
    chat.continue_final_message = body.continue_final_message
    caching = parse_chat_caching(fields, chat)
    return Request(
        prompts=chat,
        options=options,
        caller=parse_caller(fields, tenant),
        caching=caching,
        rules=parse_rules(fields),
        logprobs=body.top_logprobs if body.logprobs else body.n_probs or None,
    )


def parse_conversation(fields: Json) -> Chat:
    body = convert(fields, _Conversation)
    for name in RESERVED_VARIABLES:
        if name in body.chat_template_kwargs:
            raise ApiError.invalid("chat_template_kwargs", f"'{name}' is a field of the request")
    messages = list(enumerate(body.messages))
    breakpoints = [(i, offset) for i, each in messages for offset in _breakpoints(each)]
    return Chat(
        messages=[_for_template(each, f"messages[{i}]") for i, each in messages],
        tools=parse_tools(fields),
        thinking=None if body.reasoning_effort is None else body.reasoning_effort != "none",
        reasoning_effort=body.reasoning_effort,
        variables=json.encode(body.chat_template_kwargs),
        breakpoints=breakpoints,
        hints=breakpoints,
    )


def _breakpoints(message: _Message) -> list[int]:
    """Offsets in the joined content. A breakpoint stands at the end of its part."""
    parts = message.content if isinstance(message.content, list) else []
    ends = accumulate(len(part.text or "") for part in parts)
    return [end for part, end in zip(parts, ends, strict=True) if part.prompt_cache_breakpoint]


def _for_template(message: _Message, field: str) -> Message:
    refuse_unless(f"{field}.function_call", message.function_call, (None,))
    if message.audio is not None:
        raise ApiError.unsupported_content(f"{field}.audio", "audio")
    if message.tool_calls and message.role != "assistant":
        raise ApiError.invalid(f"{field}.tool_calls", "only an assistant's message has them")
    if message.prompt_cache_breakpoint is not None:
        raise ApiError.invalid(f"{field}.prompt_cache_breakpoint", "it belongs in a content part")
    content = message.content
    if message.role != "assistant":
        required(content, f"{field}.content")
    if isinstance(content, list):
        content = "".join(_text(part, f"{field}.content[{i}]") for i, part in enumerate(content))
    result = Message(role=message.role, content=content or "")
    if message.name is not None:
        result["name"] = message.name
    if message.tool_call_id is not None:
        result["tool_call_id"] = message.tool_call_id
    if reasoning := message.reasoning_content or message.reasoning:
        result["reasoning_content"] = reasoning
    if message.tool_calls:
        result["tool_calls"] = [
            ToolCall(call.id or "", call.function.name, call.function.arguments_text)
            for call in message.tool_calls
        ]
    return result


def _text(part: _Part, field: str) -> str:
    if part.type == "refusal":
        return part.refusal or ""
    if part.type != "text":
        raise ApiError.unsupported_content(f"{field}.type", part.type)
    return required(part.text, f"{field}.text")

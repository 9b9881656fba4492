"""Reads the body of /v1/responses."""

from typing import Literal

from msgspec import Struct, json

from ....ipc.prompts import Chat
from ....ipc.replies import OutputFormat, ReplyRules
from ...client.request import Count, ReasoningEffort, Request
from ...errors import ApiError
from ...http.tenants import Tenant
from ...http.wire import Json, convert
from ..common.blocks import parse_sampling
from ..common.caching import parse_caller, parse_chat_caching
from ..common.fields import Unsupported, required
from ..common.formats import ANY_OBJECT
from ..common.turns import Turns
from .history import STATELESS, InputHistory
from .tools import Tools, full_name

UNSUPPORTED: Unsupported = {
    "background": (False,),
    "truncation": ("disabled",),
    "context_management": ([],),
    "prompt": (),
    "moderation": (),
}


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None


class _Text(Struct, frozen=True):
    format: _Format | None = None


class _Reasoning(Struct, frozen=True):
    effort: ReasoningEffort | None = None


class _Named(Struct):
    type: Literal["function"]
    name: str
    namespace: str | None = None


class _CacheOptions(Struct, frozen=True):
    prewarm: bool | None = None


class _Body(Struct):
    max_output_tokens: Count | None = None
    tool_choice: Literal["none", "auto", "required"] | _Named = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = []
    metadata: dict[str, str] = {}
    prompt_cache_options: _CacheOptions = _CacheOptions()


def parse_response(fields: Json, tenant: Tenant) -> Request:
    for name in ("previous_response_id", "conversation"):
        if name in fields:
            message = f"'{name}' is not supported: {STATELESS}."
            raise ApiError(400, message, name, "unsupported_parameter")
    options, body = parse_sampling(fields, UNSUPPORTED), convert(fields, _Body)
    if "message.output_text.logprobs" in body.include:
        raise ApiError.invalid("include", "for logprobs, use /v1/chat/completions")
    if body.prompt_cache_options.prewarm:
        options.max_tokens = 0
    elif body.max_output_tokens is not None:
        options.max_tokens = body.max_output_tokens
    chat = _chat(fields, body.reasoning.effort)
    caching, caller = parse_chat_caching(fields, chat), parse_caller(fields, tenant)
    return Request(
        prompts=chat, options=options, caller=caller, caching=caching, rules=_rules(body)
    )


def _chat(fields: Json, effort: ReasoningEffort | None) -> Chat:
    turns = Turns()
    convert(fields, InputHistory).add_to(turns)
    if not (messages := turns.messages()):
        raise ApiError.invalid("input", "it holds nothing that the model can read")
    return Chat(
        messages=messages,
        tools=convert(fields, Tools).flatten(),
        thinking=None if effort is None else effort != "none",
        reasoning_effort=effort,
        breakpoints=turns.breakpoints()[-1:],
        hints=turns.breakpoints(),
    )


def _rules(body: _Body) -> ReplyRules:
    choice = body.tool_choice
    return ReplyRules(
        tool_choice="required" if isinstance(choice, _Named) else choice,
        tool_name=full_name(choice.namespace, choice.name) if isinstance(choice, _Named) else None,
        parallel_tool_calls=body.parallel_tool_calls,
        output_format=_output_format(body.text.format),
    )


def _output_format(format: _Format | None) -> OutputFormat | None:
    if format is None or format.type == "text":
        return None
    if format.type == "json_object":
        return OutputFormat("json_schema", ANY_OBJECT, "text.format")
    source = json.encode(required(format.schema, "text.format.schema")).decode()
    return OutputFormat("json_schema", source, "text.format")

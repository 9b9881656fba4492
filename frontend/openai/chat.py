"""The wire format of /v1/chat/completions."""

from itertools import accumulate
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, json

from ...ipc.prompts import Chat
from ..errors import ApiError
from ..generation import Event
from ..request import Request
from ..tenants import Tenant
from ..wire import convert
from .caching import parse_caching, parse_caller
from .fields import NumAlternatives, parse_options, refuse_unless
from .reply import Json, Reply, token_text

RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")


class _Breakpoint(Struct):
    mode: Literal["explicit"]


class _Part(Struct):
    type: str
    text: str | None = None
    prompt_cache_breakpoint: _Breakpoint | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None
    prompt_cache_breakpoint: Any = None


class _Conversation(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=16_384)]
    chat_template_kwargs: dict[str, Any] = {}


class _Body(Struct):
    logprobs: bool = False
    top_logprobs: NumAlternatives = 0
    n_probs: NumAlternatives = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    echo: bool = False


def parse_chat(fields: dict[str, Any], tenant: Tenant) -> Request:
    chat, body, options = parse_conversation(fields), convert(fields, _Body), parse_options(fields)
    refuse_unless("echo", body.echo, (False,))
    if body.top_logprobs and not body.logprobs:
        raise ApiError.invalid("top_logprobs", "it needs logprobs to be true")
    if body.continue_final_message and body.add_generation_prompt:
        raise ApiError.invalid("continue_final_message", "add_generation_prompt is true as well")
    chat.add_generation_prompt = body.add_generation_prompt is not False
    chat.continue_final_message = body.continue_final_message
    caching = parse_caching(fields, has_breakpoint=bool(chat.breakpoints))
    if not caching.to_breakpoint:
        chat.breakpoints = []  # what lies ahead of them is stored along with the rest
    return Request(
        prompts=chat,
        options=options,
        caller=parse_caller(fields, tenant),
        caching=caching,
        logprobs=body.top_logprobs if body.logprobs else body.n_probs or None,
    )


def parse_conversation(fields: dict[str, Any]) -> Chat:
    body = convert(fields, _Conversation)
    for name in RESERVED_VARIABLES:
        if name in body.chat_template_kwargs:
            raise ApiError.invalid("chat_template_kwargs", f"'{name}' is a field of the request")
    messages = list(enumerate(body.messages))
    return Chat(
        messages=[_for_template(each, f"messages[{i}]") for i, each in messages],
        variables=json.encode(body.chat_template_kwargs),
        breakpoints=[(i, offset) for i, each in messages for offset in _breakpoints(each)],
    )


def _breakpoints(message: _Message) -> list[int]:
    """Offsets in the joined content. A breakpoint stands at the end of its part."""
    parts = message.content if isinstance(message.content, list) else []
    ends = accumulate(len(part.text or "") for part in parts)
    return [end for part, end in zip(parts, ends, strict=True) if part.prompt_cache_breakpoint]


def _for_template(message: _Message, field: str) -> dict[str, str]:
    refuse_unless(f"{field}.tool_calls", message.tool_calls or [], ([],))
    if message.prompt_cache_breakpoint is not None:
        raise ApiError.invalid(f"{field}.prompt_cache_breakpoint", "it belongs in a content part")
    content = message.content
    if content is None and message.role != "assistant":
        raise ApiError.invalid(f"{field}.content", "it is required")
    if isinstance(content, list):
        content = "".join(_text(part, f"{field}.content[{i}]") for i, part in enumerate(content))
    values = {
        "role": message.role,
        "content": content or "",
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content,
    }
    return {name: value for name, value in values.items() if value is not None}


def _text(part: _Part, field: str) -> str:
    if part.type != "text":
        raise ApiError.invalid(f"{field}.type", f"only 'text' is supported, not {part.type[:40]!r}")
    if part.text is None:
        raise ApiError.invalid(f"{field}.text", "it is required")
    return part.text


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole_choice(self, event: Event) -> Json:
        return {
            "index": event.choice,
            "message": {"role": "assistant", "content": event.text},
            "logprobs": None if self._request.logprobs is None else _logprobs(event),
            "finish_reason": event.finish_reason,
        }

    def opening_choices(self) -> list[Json]:
        # All at once, because the SDK needs the choices to appear in the order of their indices.
        delta = {"role": "assistant", "content": ""}
        return [_chunk_choice(choice, delta) for choice in range(self._generation.num_choices)]

    def chunk_choices(self, event: Event) -> list[Json]:
        choices = []
        if event.text or event.logprobs:
            logprobs = _logprobs(event) if event.logprobs else None
            choices.append(_chunk_choice(event.choice, {"content": event.text}, logprobs))
        if event.finish_reason:
            choices.append(_chunk_choice(event.choice, {}) | {"finish_reason": event.finish_reason})
        return choices


def _chunk_choice(choice: int, delta: Json, logprobs: Json | None = None) -> Json:
    return {"index": choice, "delta": delta, "logprobs": logprobs, "finish_reason": None}


def _logprobs(event: Event) -> Json:
    def describe(piece: bytes, logprob: float | None) -> Json:
        return {"token": token_text(piece), "logprob": logprob, "bytes": list(piece)}

    content = [
        describe(entry.piece, entry.logprob)
        | {"top_logprobs": [describe(piece, logprob) for _, piece, logprob in entry.top]}
        for entry in event.logprobs or ()
    ]
    return {"content": content}

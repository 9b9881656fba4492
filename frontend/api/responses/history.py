"""Reads the instructions and the input items of a response."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ....ipc.prompts import ToolCall
from ...errors import ApiError
from ...limits import MAX_MESSAGES
from ..common.fields import required
from ..common.turns import PARAGRAPH, Turns
from .tools import full_name

STATELESS = "this server stores no responses; send the whole conversation in 'input'"
_TEXT_TYPES = ("input_text", "output_text", "reasoning_text", "text")


class _Breakpoint(Struct):
    mode: Literal["explicit"]
    ttl: None = None  # it promises a lifetime, which only a pin has


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str = ""
    prompt_cache_breakpoint: _Breakpoint | None = None


class _Item(Struct):
    """Every type of item in one, so that an unsupported type gets an error of its own."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[_Part] | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: object = None  # other types of item have other shapes here
    output: str | list[_Part] | dict[str, object] | None = None


class InputHistory(Struct):
    input: str | Annotated[list[_Item], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None

    def add_to(self, turns: Turns) -> None:
        if self.instructions:
            turns.add_text("system", self.instructions)
        if isinstance(self.input, str):
            turns.add_text("user", self.input)
            return
        for index, item in enumerate(self.input):
            _add_item(turns, item, f"input[{index}]")


def _add_item(turns: Turns, item: _Item, field: str) -> None:
    is_reference = item.id is not None and item.role is None
    match item.type or ("item_reference" if is_reference else "message"):
        case "message":
            # Agents send both roles at the start, where many templates take only one message.
            role = "system" if item.role == "developer" else required(item.role, f"{field}.role")
            _add_content(turns, role, item.content, f"{field}.content")
        case "reasoning":  # another server's may have just a summary, which is not its reasoning
            for index, part in enumerate(_as_parts(item.content or "")):
                turns.add_reasoning(_text(part, f"{field}.content[{index}]"))
        case "function_call":
            if not isinstance(item.arguments, str):
                raise ApiError.invalid(f"{field}.arguments", "it must be a string of JSON")
            name = full_name(item.namespace, required(item.name, f"{field}.name"))
            id = required(item.call_id, f"{field}.call_id")
            turns.add_call(ToolCall(id, name, item.arguments))
        case "function_call_output":
            if isinstance(item.output, dict):
                raise ApiError.invalid(f"{field}.output", "it must be a string or a list of parts")
            turns.begin_result(required(item.call_id, f"{field}.call_id"))
            _add_content(turns, "tool", item.output, f"{field}.output")
        case "item_reference":
            raise ApiError.invalid(field, f"it refers to a stored item, but {STATELESS}")
        case other:
            raise ApiError.unsupported_content(f"{field}.type", other)


def _add_content(turns: Turns, role: str, content: str | list[_Part] | None, field: str) -> None:
    separator = PARAGRAPH  # between messages; the parts of one are joined as in a chat
    for index, part in enumerate(_as_parts(required(content, field) or "")):
        text = _text(part, f"{field}[{index}]")
        turns.add_text(role, text, separator)
        separator = "" if text else separator
        if part.prompt_cache_breakpoint:
            turns.mark()


def _as_parts(content: str | list[_Part]) -> list[_Part]:
    return [_Part("text", content)] if isinstance(content, str) else content


def _text(part: _Part, field: str) -> str:
    if part.type == "refusal":
        return part.refusal
    if part.type not in _TEXT_TYPES:
        raise ApiError.unsupported_content(f"{field}.type", part.type)
    return required(part.text, f"{field}.text")

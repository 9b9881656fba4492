"""Reads the system prompt and the messages of Anthropic's requests."""

import json
import re
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from ....ipc.prompts import ToolCall
from ...errors import ApiError
from ...limits import MAX_MESSAGES
from ..common.fields import required
from ..common.turns import Turns
from .signatures import omitted_text

# Claude Code opens its system prompt with this line. It differs in every request, so that no
# prompt would ever be found in the cache, and it is not meant for the model.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_ROLE_OF = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


class CacheControl(Struct):
    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] | None = None


class _Text(Struct):
    type: str  # any, so that an unsupported one gets an error of its own
    text: str | None = None
    cache_control: CacheControl | None = None


class _Block(_Text):
    """Every type of block in one."""

    thinking: str = ""
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] = {}
    tool_use_id: str | None = None
    content: str | list[_Text] | dict[str, Any] | None = None  # a hosted tool's is an object
    is_error: bool | None = None


Kind = TypeVar("Kind", bound=_Text)


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class MessageHistory(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[_Text] = []

    def add_to(self, turns: Turns) -> None:
        for index, block in enumerate(_as_blocks(self.system)):
            block.text = block.text and _BILLING_LINE.sub("", block.text)
            if block.text != "":  # an empty one would displace the server's own system prompt
                _add_text(turns, "system", block, f"system[{index}]")
        for number, message in enumerate(self.messages):
            for index, each in enumerate(_as_blocks(message.content or "")):
                _add_block(turns, message.role, each, f"messages[{number}].content[{index}]")


def _as_blocks(content: str | list[Kind]) -> list[Kind] | list[_Block]:
    return [_Block("text", content)] if isinstance(content, str) else content


def _add_block(turns: Turns, role: str, block: _Block, field: str) -> None:
    if (owner := _ROLE_OF.get(block.type, role)) != role:
        raise ApiError.invalid(f"{field}.type", f"{block.type} belongs in the {owner}'s message")
    match block.type:
        case "thinking":
            turns.add_reasoning(block.thinking or omitted_text(block.signature or ""))
        case "redacted_thinking":
            pass  # only the server that wrote it can read it
        case "tool_use":
            id, name = required(block.id, f"{field}.id"), required(block.name, f"{field}.name")
            turns.add_call(ToolCall(id, name, json.dumps(block.input, ensure_ascii=False)))
        case "tool_result":
            _add_result(turns, block, field)
        case _:
            _add_text(turns, role, block, field)
    if block.cache_control:
        turns.mark()


def _add_result(turns: Turns, result: _Block, field: str) -> None:
    if isinstance(result.content, dict):
        raise ApiError.invalid(f"{field}.content", "it must be a string or a list of blocks")
    turns.begin_result(required(result.tool_use_id, f"{field}.tool_use_id"))
    if result.is_error:  # templates have no field for it
        turns.add_text("tool", "The call failed.")
    for index, block in enumerate(_as_blocks(result.content or "")):
        _add_text(turns, "tool", block, f"{field}.content[{index}]")


def _add_text(turns: Turns, role: str, block: _Text, field: str) -> None:
    if block.type != "text":
        raise ApiError.unsupported_content(f"{field}.type", block.type)
    turns.add_text(role, required(block.text, f"{field}.text"))
    if block.cache_control:
        turns.mark()

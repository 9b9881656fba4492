"""Puts tools, calls and their results into the form that a chat template takes."""

import re
from collections.abc import Iterator

import msgspec

from ...ipc.prompts import Message, Tool, ToolCall
from ...ipc.settings import ToolCallParser
from ..parsers.reply_format import Arguments
from ..parsers.reply_formats import REPLY_FORMATS, format_named
from .escaping import Escaping
from .generic_tools import Json, as_plain_turns, with_prompt
from .sandbox import OutOfTime
from .template import ChatTemplate

_SCHEMA = b'{"type": "object", "properties": {}, "required": []}'
PROBE_TOOL = Tool("probe", "probe's purpose", _SCHEMA)
_CALL = ToolCall("123456789", "probe", '{"key": "probe value"}')


class ToolAdapter:
    """Probes a template for its reply format and quirks. One without tools gets a prompt."""

    def __init__(self, template: ChatTemplate, parser: ToolCallParser, escape: Escaping) -> None:
        self.template, self._escape = template, escape
        self.format = format_named("hermes" if parser == "auto" else parser)
        self._takes_text = False  # arguments as a string, where most take an object
        written = self._try_calls(1)
        if "probe value" not in written:
            self._takes_text = True
            written = self._try_calls(1)
        self.sample = written  # a chat with a tool, a call and its result
        fitting = [
            format
            for format in REPLY_FORMATS
            if re.search(format.signature, written) and parser in ("auto", format.name)
        ]
        self.format = fitting[0] if fitting else self.format
        knows_tools = "probe's purpose" in written and "probe value" in written
        self._is_generic = not knows_tools or (parser == "auto" and not fitting)
        self._takes_one_call = not self._try_calls(2)
        self._needs_answers = not self._try_calls(1, Message(role="user", content="b"))
        opening = [Message(role="system", content="probe"), Message(role="user", content="a")]
        self._has_system_role = "probe" in self._try(opening, [])

    def prepare(self, messages: list[Message], tools: list[Tool]) -> tuple[list[Json], list[Json]]:
        """The template's `messages` and `tools`, escaped."""
        described = [self._describe(tool) for tool in tools]
        if self._is_generic:
            turns = as_plain_turns(messages, self._escape.message, self._write)
            return with_prompt(turns, described, self.format, self._has_system_role), []
        if self._takes_one_call:
            messages = list(_one_call_a_turn(messages))
        if self._needs_answers:
            messages = list(_with_answers(messages))
        return [self._for_template(message) for message in messages], described

    def _try_calls(self, count: int, *later: Message) -> str:
        result = Message(role="tool", content="done", tool_call_id=_CALL.id)
        asking = Message(role="assistant", content="", tool_calls=[_CALL] * count)
        messages = [Message(role="user", content="a"), asking, *[result] * count, *later]
        return self._try(messages, [PROBE_TOOL])

    def _try(self, messages: list[Message], tools: list[Tool]) -> str:
        variables = {"tools": [self._describe(tool) for tool in tools] or None}
        try:
            return self.template.render(list(map(self._for_template, messages)), variables, True)
        except (Exception, OutOfTime):  # a template is a program, and may raise anything
            return ""

    def _describe(self, tool: Tool) -> Json:
        """A tool as the template sees it: alike for every API, so that all of them hit one pin."""
        parameters = tool.parameters and self._escape.schema(msgspec.json.decode(tool.parameters))
        function = self._escape.text({"name": tool.name, "description": tool.description})
        function["parameters"] = parameters
        given = {key: value for key, value in function.items() if value is not None}
        return {"type": "function", "function": given}

    def _for_template(self, message: Message) -> Json:
        result = self._escape.message(message)
        if "tool_calls" in message:
            result["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        if "tool_call_id" in message:
            result["tool_call_id"] = self.format.spell_id(result["tool_call_id"])
        return result

    def _call(self, call: ToolCall) -> Json:
        arguments = self._arguments(call)
        function = {
            "name": self._escape.text(call.name),
            "arguments": str(arguments) if self._takes_text else arguments,
        }
        id = self.format.spell_id(self._escape.text(call.id))
        return {"id": id, "type": "function", "function": function}

    def _write(self, call: ToolCall) -> str:
        return self.format.write_call(self._escape.text(call.name), self._arguments(call))

    def _arguments(self, call: ToolCall) -> Arguments:
        """A call that was cut short has no valid JSON, yet may come back as history."""
        source = call.arguments.strip() or "{}"
        try:
            values = msgspec.json.decode(source, type=Json)
        except (ValueError, RecursionError):
            values = {}
        return Arguments(self._escape.reply(values), self._escape.reply(source))


def _with_answers(messages: list[Message]) -> Iterator[Message]:
    """Adds an answer between a result and the user's next message, where roles must alternate."""
    is_unanswered = False
    for message in messages:
        if is_unanswered and message["role"] == "user":
            yield Message(role="assistant", content=" ")  # some refuse an empty one
        yield message
        is_unanswered = message["role"] == "tool" or "tool_calls" in message


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Splits a turn of several calls, so that each follows the result of the one before."""
    later: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            yield from later
            calls = message.get("tool_calls", [])
            later = [Message(role="assistant", content="", tool_calls=[c]) for c in calls[1:]]
            yield {**message, "tool_calls": calls[:1]} if calls else message
        else:
            yield message
            if later:
                yield later.pop(0)
    yield from later

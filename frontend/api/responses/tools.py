"""The tools of a response. The model sees one flat list, whatever namespaces they came in."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct, json

from ....ipc.prompts import Tool
from ...errors import ApiError
from ...http.wire import Json
from ...limits import MAX_TOOL_NAME_CHARACTERS
from ..common.fields import refuse_unless, required


class _Function(Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class _Entry(_Function):
    # Bounded before it is copied into the name of each of a namespace's tools.
    name: Annotated[str, Meta(max_length=MAX_TOOL_NAME_CHARACTERS)] | None = None
    tools: list[_Function] = []  # of a namespace


class Tools(Struct):
    tools: list[_Entry] = []

    def flatten(self) -> list[Tool]:
        return [_tool(namespace, function, field) for namespace, function, field in self._each()]

    def namespaces(self) -> dict[str, str]:
        """The namespace of each function that has one, by the function's full name."""
        return {
            full_name(namespace, function.name or ""): namespace
            for namespace, function, _ in self._each()
            if namespace
        }

    def _each(self) -> Iterator[tuple[str | None, _Function, str]]:
        for index, entry in enumerate(self.tools):
            field = f"tools[{index}]"
            if entry.type != "namespace":
                yield None, entry, field
                continue
            for inner, function in enumerate(entry.tools):
                yield required(entry.name, f"{field}.name"), function, f"{field}.tools[{inner}]"


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _tool(namespace: str | None, function: _Function, field: str) -> Tool:
    if function.type != "function":
        problem = f"only 'function' is supported; turn {function.type[:40]!r} off in the client"
        raise ApiError.invalid(f"{field}.type", problem)
    refuse_unless(f"{field}.defer_loading", bool(function.defer_loading), (False,))
    name = full_name(namespace, required(function.name, f"{field}.name"))
    schema = None if function.parameters is None else json.encode(function.parameters)
    return Tool(name, function.description, schema, bool(function.strict))

"""Gemma 4's notation for values: JSON with bare keys, and raw strings between quote tokens.

Plain JSON is read too, and a grammar asks for it where a schema says more than these rules can.
"""

import json
import re

from .lark import Lark, Schema, literal
from .parameters import (
    COMMENTS,
    DEFINITIONS,
    alternatives,
    by_itself,
    quote,
    stream_string,
    to_json,
)
from .scanner import WHITESPACE, Emit, Scanner, Wait

QUOTE = '<|"|>'
MAX_DEPTH = 64
MAX_COUNTED_ITEMS = 1000
BARE_KEY = r'[^\s:,{}\[\]<"]+'
NUMBER = r"/-?(0|[1-9][0-9]{0,19})(\.[0-9]{1,20})?([eE][+-]?[0-9]{1,2})?/"
KEYWORDS = {  # that the rules enforce, for each type
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"enum", "pattern", "minLength", "maxLength"},
    None: set(),
}


def write_value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{write_value(own)}" for key, own in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(write_value, value)) + "]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else json.dumps(value)


def read_value(reader: Scanner, emit: Emit, depth: int = 0) -> Wait[bool]:
    """Emits a value as JSON while it comes. False if it breaks off."""
    yield from reader.take_all()
    if (first := (yield from reader.peek())) in ("{", "["):
        return depth < MAX_DEPTH and (yield from _read_members(reader, emit, first, depth))
    return (yield from _read_scalar(reader, emit, is_key=False))


def _read_members(reader: Scanner, emit: Emit, opening: str, depth: int) -> Wait[bool]:
    closing, separator = "}" if opening == "{" else "]", ""
    yield from reader.take(opening)
    emit(opening)
    while not (yield from reader.take(closing)):
        emit(separator)
        if opening == "{":
            yield from reader.take_all()
            if not (
                (yield from _read_scalar(reader, emit, True)) and (yield from reader.take(":"))
            ):
                return False
            emit(": ")
        if not (yield from read_value(reader, emit, depth + 1)):
            return False
        if not ((yield from reader.take(",")) or (yield from reader.comes_next(closing))):
            return False
        separator = ", "
    emit(closing)
    return True


def _read_scalar(reader: Scanner, emit: Emit, is_key: bool) -> Wait[bool]:
    if (yield from reader.take(QUOTE)):
        return (yield from stream_string(reader, (QUOTE,), emit))
    if (yield from reader.peek()) == '"':
        return (yield from reader.copy_json(emit))
    if word := (yield from reader.take_until(":{}<" if is_key else ",}]<")).rstrip(WHITESPACE):
        emit(quote(word) if is_key else to_json(word, []))
    return bool(word)


class ValueRules:
    """Translates schemas into rules. Keys come in the order in which the template sorts them."""

    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self._quote = lark.marker(QUOTE)
        self._root: Schema = {}
        self._known: dict[str, str] = {}  # the rule for each schema, since one may contain itself
        self._string = lark.rule(self._quote, lark.until(QUOTE))
        self._any = lark.declare()
        self._object = self._members([], f"/{BARE_KEY}:/ {self._any}")
        others = '"true"', '"false"', '"null"', NUMBER, self._list(self._any, 0, None)
        lark.define(self._any, " | ".join([self._string, self._object, *others]))

    def arguments(self, schema: Schema | None) -> str:
        if schema is None:
            return self._object
        self._root, self._known = schema, {}
        return self._value(schema)

    def _value(self, schema: object) -> str:
        if not isinstance(schema, dict):
            return self._any if schema is True else self._lark.json({"allOf": [schema]})
        if (key := json.dumps(schema)) not in self._known:
            self._known[key] = name = self._lark.declare()
            choices = [self._typed(each) or self._json(each) for each in self._split(schema)]
            self._lark.define(name, " | ".join(choices))
        return self._known[key]

    def _split(self, schema: Schema) -> list[Schema]:
        """Branches that add to the keywords beside them are for llguidance to combine."""
        has_branches = not schema.keys().isdisjoint(("anyOf", "oneOf", "allOf", "$ref"))
        adds = has_branches and not schema.keys().isdisjoint(set().union(*KEYWORDS.values()))
        return [schema] if adds else alternatives(schema, self._root)

    def _typed(self, schema: Schema) -> str | None:
        """None if it has to be JSON, as numbers are anyway."""
        kind, used = schema.get("type"), schema.keys() - COMMENTS - set(DEFINITIONS) - {"type"}
        if kind == "null" and not used:
            return '("null" | "None")'  # as the template writes it
        if isinstance(kind, list) or kind not in KEYWORDS or not used <= KEYWORDS[kind]:
            return None
        match kind:
            case "object":
                return self._properties(schema)
            case "array":
                least, most = schema.get("minItems", 0), schema.get("maxItems")
                items = schema.get("items", True)
                if items is False or max(least, most or 0) > MAX_COUNTED_ITEMS:
                    return None
                return self._list(self._value(items), least, most)
            case "string":
                return self._text(schema, used)
        return self._any

    def _json(self, schema: Schema) -> str:
        own = by_itself(schema, self._root)
        if schema != self._root and re.search(r'"\$ref": "#(?!/\$defs/|/definitions/)', quote(own)):
            raise ValueError("a $ref must lead into $defs for this model's notation")
        return self._lark.json(own)

    def _text(self, schema: Schema, used: set[str]) -> str | None:
        if not used:
            return self._string
        if "enum" in used:
            texts = schema["enum"]
            if used != {"enum"} or not texts or any(QUOTE in text for text in texts):
                return None
            choices = " | ".join(map(literal, texts))
            return f"{self._quote} {self._lark.terminal(choices)} {self._quote}"
        least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
        regexes = [f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"]
        if "pattern" in used:
            if (regex := _whole_match(schema["pattern"])) is None:
                return None
            regexes.append(regex)
        text = self._lark.text_without(QUOTE, " & ".join(regexes))
        return f"{self._quote} {self._lark.until(QUOTE, text)}"

    def _list(self, item: str, least: int, most: int | None) -> str:
        if most == 0 == least:
            return '"[" "]"'
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 and least <= 1 else f'("," {item}){count}'
        return self._lark.rule('"["', f"({item} {more})" + ("" if least else "?"), '"]"')

    def _properties(self, schema: Schema) -> str | None:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if set(required) - properties.keys() or any(QUOTE in key for key in properties):
            return None
        members = [
            (f"{self._key(key)} {self._value(properties[key])}", key in required)
            for key in sorted(properties, key=str.lower)
            if properties[key] is not False or key in required
        ]
        if (others := schema.get("additionalProperties", not properties)) is False:
            return self._members(members, None)
        known = "".join(f" & ~{literal(f'{key}:')}" for key in properties)
        key = self._lark.terminal(f"/{BARE_KEY}:/{known}")
        return self._members(members, f"{key} {self._value(others)}")

    def _key(self, key: str) -> str:
        if re.fullmatch(f"{BARE_KEY}( {BARE_KEY})*", key):
            return literal(f"{key}:")
        return f'{self._quote} {literal(key) if key else ""} {self._quote} ":"'

    def _members(self, members: list[tuple[str, bool]], other: str | None) -> str:
        """Built from the end: what is left of an object is `first`, or `rest` after a member."""
        rest = self._lark.rule(f'("," {other})*' if other else "", '"}"')
        first = self._lark.either([f"{other} {rest}", '"}"']) if other else rest
        for member, is_needed in reversed(members):
            present = self._lark.rule(member, rest)
            first = present if is_needed else self._lark.either([present, first])
            rest = self._lark.either([f'"," {present}', *([] if is_needed else [rest])])
        return self._lark.rule('"{"', first)


def _whole_match(pattern: str) -> str | None:
    """A regex for texts in which a search finds the pattern. None if it has inner anchors."""
    from llguidance import regex_to_lark

    is_closed = re.search(r"(?<!\\)(\\\\)*\$\Z", pattern) is not None
    inner = pattern[: -1 if is_closed else None].removeprefix("^")
    if re.search(r"\$|(?<!\[)\^", inner):
        return None
    before, after = ("" if edge else "(?s:.*)" for edge in (pattern.startswith("^"), is_closed))
    return f"/{before}(?:{regex_to_lark(inner, 'dw')}){after}/"

"""Parameters that a model writes as bare text, to which only a schema gives their types."""

import json
from urllib.parse import unquote

import msgspec

from .lark import Lark, Schema, literal
from .scanner import Emit, Scanner, Wait
from .tool_calls import CallReader

TEXT = "text"  # beside JSON's types: a string that is written without quotes
MAX_ALTERNATIVES = 256  # looked at for a parameter, since references may go round in circles
STRING_KEYWORDS = {"pattern", "format", "minLength", "maxLength", "allOf", "not"}
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates write them
DEFINITIONS = ("$defs", "definitions")
COMMENTS = {"title", "description", "default", "examples", "$schema", "$id", "$comment"}
# What a schema may say of the parameters as a whole, since each is enforced by itself.
KEYWORDS = {"type", "properties", "required", "additionalProperties", *DEFINITIONS}
TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """Splits a schema into ones of at most one type each, which together allow the same."""
    found: list[Schema] = []
    todo = [schema]
    for _ in range(MAX_ALTERNATIVES):
        if not todo:
            return found
        each = todo.pop()
        rest = dict(each) if isinstance(each, dict) else {}
        if "$ref" in rest:
            todo.append(_follow(rest.pop("$ref"), root) | rest)
        elif branches := rest.pop("anyOf", None) or rest.pop("oneOf", None):
            todo += [rest | branch for branch in branches]
        elif isinstance(rest.get("allOf"), list) and len(rest["allOf"]) == 1:
            todo.append(rest.pop("allOf")[0] | rest)
        elif "const" in rest:
            todo.append({"enum": [rest.pop("const")]} | rest)
        elif isinstance(rest.get("type"), list):
            todo += [rest | {"type": name} for name in rest["type"]]
        elif "enum" in rest and "type" not in rest:
            names = sorted({TYPE_NAMES[type(value)] for value in rest["enum"]})
            todo += [rest | {"type": name} for name in names]
        elif "enum" in rest and rest["type"] == "string":
            found.append(rest | {"enum": [v for v in rest["enum"] if isinstance(v, str)]})
        else:
            found.append(rest)
    raise ValueError(f"a parameter has over {MAX_ALTERNATIVES} alternatives")


def is_bare_text(schema: Schema) -> bool:
    """Whether it is a string with no rules to enforce, and no choice that could pass for JSON."""
    if schema.get("type") != "string" or not STRING_KEYWORDS.isdisjoint(schema):
        return False
    return all(to_json(text, []) == to_json(text, [TEXT]) for text in schema.get("enum", ()))


def parameter_types(schema: Schema) -> dict[str, list[str]]:
    """Each parameter's types. An empty list allows any, and is what a faulty schema gets."""

    def types(own: object) -> list[str]:
        try:
            names = {TEXT if is_bare_text(s) else s.get("type") for s in alternatives(own, schema)}
        except (ValueError, TypeError):
            return []
        return sorted(map(str, names)) if None not in names else []

    properties = schema.get("properties")
    return {k: types(own) for k, own in properties.items()} if isinstance(properties, dict) else {}


def to_json(text: str, types: list[str]) -> str:
    """The text itself if it is JSON of such a type, and otherwise a string that holds it."""
    source = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        name = TYPE_NAMES[type(msgspec.json.decode(source))]
    except (ValueError, RecursionError):
        return quote(text)
    names = {"integer", "number"} if name in ("integer", "number") else {name}
    is_fit = not types or not names.isdisjoint(types)
    return source if is_fit else quote(text)


def quote(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def write_value(value: object) -> str:
    return value if isinstance(value, str) else quote(value)


def read_value(reader: CallReader, ends: tuple[str, ...], types: list[str]) -> Wait[bool]:
    """Reads a value and one of its ends. Only what is sure to be a string can be streamed."""
    if types == [TEXT]:
        return (yield from stream_string(reader, ends, reader.add_arguments))
    pieces: list[str] = []
    start = reader.position  # a string inside JSON may spell an end
    yield from reader.take_all()
    is_json = TEXT not in types and (yield from reader.copy_json(pieces.append))
    if not (is_json and (yield from reader.comes_next(ends[-1]))):
        reader.position, pieces = start, []
    end = yield from reader.copy_until(ends, pieces.append)
    reader.add_arguments(to_json("".join(pieces), types))
    return end is not None


def stream_string(reader: Scanner, ends: tuple[str, ...], emit: Emit) -> Wait[bool]:
    """Emits raw text as a JSON string. Returns whether one of the ends came."""
    emit('"')
    end = yield from reader.copy_until(ends, lambda text: emit(quote(text)[1:-1]))
    emit('"' if end else "")
    return end is not None


def listed_parameters(schema: Schema) -> list[tuple[str, object, bool]]:
    """Each one's key and schema, and whether it is required. Raises `ValueError`."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if unknown := (schema.keys() - KEYWORDS - COMMENTS) or set(required) - properties.keys():
        raise ValueError(f"{min(unknown)!r} cannot be enforced on this model's XML parameters")
    return [(key, own, key in required) for key, own in properties.items()]


def value_rule(lark: Lark, schema: object, root: Schema, text: str, end: str) -> str:
    """A value and its `end`, or else `text`. A string with a pattern or a length is in quotes."""
    values = []
    for each in alternatives(schema, root):
        if not is_bare_text(each):
            values += [lark.json(by_itself(each, root)), *map(literal, _python_words(each))]
        elif "enum" in each:
            values += map(literal, each["enum"])
        else:
            return text
    return lark.rule(lark.either(values), end)


def by_itself(schema: Schema, root: Schema) -> Schema:
    """A part of a schema, with no more than it needs, so that like parts share a rule."""
    own = {key: value for key, value in schema.items() if key not in COMMENTS}
    refers = '"$ref"' in quote(own)
    return own | {key: root[key] for key in DEFINITIONS if refers and key in root}


def _python_words(schema: Schema) -> list[str]:
    if schema.keys() - COMMENTS != {"type"}:
        return []
    return {"boolean": ["True", "False"], "null": ["None"]}.get(schema["type"], [])


def _follow(reference: object, root: Schema) -> Schema:
    target: object = root
    for step in unquote(str(reference)).split("/")[1:]:  # a JSON pointer, in a URI's fragment
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    if not (isinstance(target, dict) and str(reference).startswith("#")):
        raise ValueError(f"the reference {str(reference)[:80]!r} leads nowhere")
    return target

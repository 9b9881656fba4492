"""What a schema says of parameters that a model writes as bare text."""

import json
from urllib.parse import unquote

import msgspec

from .lark import Schema

TEXT = "text"  # beside JSON's types: a string that is written without quotes
MAX_ALTERNATIVES = 256  # looked at for a parameter, since references may go round in circles
STRING_KEYWORDS = {"pattern", "format", "minLength", "maxLength", "allOf", "not"}
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates write them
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
        return json.dumps(text, ensure_ascii=False)
    names = {"integer", "number"} if name in ("integer", "number") else {name}
    is_fit = not types or not names.isdisjoint(types)
    return source if is_fit else json.dumps(text, ensure_ascii=False)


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

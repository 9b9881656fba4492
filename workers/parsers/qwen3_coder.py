"""The reply format of Qwen3-Coder, where only the schema says whether `7` is a number or text."""

import json

from .lark import Lark, Schema, Tools, literal
from .parameters import TEXT, alternatives, is_bare_text, to_json
from .reply_format import Arguments, ReplyFormat
from .scanner import Wait
from .tool_calls import CallReader

END = "</parameter>"
# What a schema may say of the parameters as a whole, since each is enforced by itself.
KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
COMMENTS = {"title", "description", "default", "examples", "$schema", "$id", "$comment"}


class Qwen3CoderFormat(ReplyFormat):
    """`<tool_call><function=f><parameter=x>7</parameter></function></tool_call>`, on lines."""

    name = "qwen3_coder"
    openers = ("<tool_call>", "<function=")  # the model sometimes leaves out the outer tag
    other_markers = ("</tool_call>",)
    needs_types = True
    signature = r"<tool_call>\s*<function=probe>\s*<parameter=key>"

    def read_calls(self, reader: CallReader, opener: str) -> Wait[None]:
        if opener == "<tool_call>" and not (yield from reader.take("<function=")):
            return
        if not (name := (yield from reader.take_line_until(">"))):
            return
        reader.begin(name)
        reader.add_arguments("{")
        types, separator = reader.tools.get(name, {}), ""
        while (yield from reader.take("<parameter=")):
            if (key := (yield from reader.take_line_until(">"))) is None:
                return
            reader.add_arguments(f"{separator}{_quote(key)}: ")
            if not (yield from _read_value(reader, types.get(key, []))):
                return
            reader.commit()
            separator = ", "
        is_closed = yield from reader.drop("</function>")
        if (yield from reader.drop("</tool_call>")) or is_closed:
            reader.add_arguments("}")
            reader.is_whole = True

    def write_call(self, name: str, arguments: Arguments) -> str:
        texts = {k: v if isinstance(v, str) else _quote(v) for k, v in arguments.items()}
        parameters = "".join(f"<parameter={key}>\n{text}\n{END}\n" for key, text in texts.items())
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"

    def call_rules(self, lark: Lark, tools: Tools, is_parallel: bool) -> dict[str, str]:
        text = lark.lazy(END)
        call = lark.either(
            literal(f"{name}>\n") + " " + _parameters(lark, schema, text)
            for name, schema in tools.items()
        )
        rest = lark.rule(call, r'"</function>\n"', lark.marker("</tool_call>"))
        whole = lark.rule(r'"\n<function="', rest)
        more = rf'("\n" {lark.marker("<tool_call>")} {whole})*' if is_parallel else ""
        return {"<tool_call>": lark.rule(whole, more), "<function=": lark.rule(rest, more)}


def _quote(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _read_value(reader: CallReader, types: list[str]) -> Wait[bool]:
    """Reads a parameter's value. Only what is sure to be a string can be streamed."""
    yield from reader.take("\n", after="")
    ends = ("\n" + END, END)
    if types == [TEXT]:
        reader.add_arguments('"')
        end = yield from reader.copy_until(ends, lambda t: reader.add_arguments(_quote(t)[1:-1]))
        reader.add_arguments('"' if end else "")
    else:
        pieces: list[str] = []
        end = yield from reader.copy_until(ends, pieces.append)
        reader.add_arguments(to_json("".join(pieces), types))
    return end is not None


def _parameters(lark: Lark, schema: Schema | None, text: str) -> str:
    if schema is None:
        return rf'(/<parameter=[^>\n]+>\n/ {text} "\n")*'
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if unknown := (schema.keys() - KEYWORDS - COMMENTS) or set(required) - properties.keys():
        raise ValueError(f"{min(unknown)!r} cannot be enforced on this model's XML parameters")
    rules = []
    for key, own in properties.items():
        value = _value(lark, alternatives(own, schema), schema, text)
        rule = lark.rule(literal(f"<parameter={key}>\n"), value, r'"\n"')
        rules.append(rule if key in required else f"{rule}?")
    return " ".join(rules)


def _value(lark: Lark, schemas: list[Schema], root: Schema, text: str) -> str:
    """A value and its closing tag. A string with a pattern or a length is written in quotes."""
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    values = []
    for schema in schemas:
        if not is_bare_text(schema):
            values.append(lark.json(schema | definitions))
        elif "enum" in schema:
            values += map(literal, schema["enum"])
        else:
            return text
    return lark.rule(lark.either(values), literal("\n" + END))

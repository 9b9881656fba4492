"""The reply format of Qwen3-Coder, where only the schema says whether `7` is a number or text."""

from .lark import Lark, Schema, Tools, literal
from .parameters import listed_parameters, quote, read_value, value_rule, write_value
from .reply_format import Arguments, ReplyFormat
from .scanner import Wait
from .tool_calls import CallReader

END = "</parameter>"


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
            reader.add_arguments(f"{separator}{quote(key)}: ")
            yield from reader.take("\n", after="")
            if not (yield from read_value(reader, ("\n" + END, END), types.get(key, []))):
                return
            reader.commit()
            separator = ", "
        is_closed = yield from reader.drop("</function>")
        if (yield from reader.drop("</tool_call>")) or is_closed:
            reader.add_arguments("}")
            reader.is_whole = True

    def write_call(self, name: str, arguments: Arguments) -> str:
        texts = {key: write_value(value) for key, value in arguments.items()}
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


def _parameters(lark: Lark, schema: Schema | None, text: str) -> str:
    if schema is None:
        return rf'(/<parameter=[^>\n]+>\n/ {text} "\n")*'
    rules = []
    for key, own, is_needed in listed_parameters(schema):
        value = value_rule(lark, own, schema, text, literal("\n" + END))
        rule = lark.rule(literal(f"<parameter={key}>\n"), value, r'"\n"')
        rules.append(rule if is_needed else f"{rule}?")
    return " ".join(rules)

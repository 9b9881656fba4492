"""The call syntaxes whose arguments are JSON."""

import hashlib
import re
import secrets

from ..chat.template import Arguments
from .calls import ID_CHARACTERS, CallReader, CallSyntax, Tools
from .lark import Lark, literal
from .scanner import Wait


def _call_object(lark: Lark, tools: Tools, key: str) -> str:
    """Cut as a JSON grammar would cut it, so that the lexer lets the two stand side by side."""

    def pieces(*texts: str) -> str:
        return " ".join(map(literal, texts))

    endings = [
        pieces(f'"{name}"', ",", " ", f'"{key}"', ":", " ") + " " + lark.json(schema)
        for name, schema in tools.items()
    ]
    return lark.rule(pieces("{", '"name"', ":", " "), lark.either(endings), '"}"')


class Hermes(CallSyntax):
    """`<tool_call>{"name": "f", "arguments": {"x": 7}}</tool_call>`"""

    name = "hermes"
    openers = ("<tool_call>",)
    other_markers = ("</tool_call>",)
    sample = r'<tool_call>\s*\{"name": "probe"'

    def read(self, reader: CallReader, opener: str) -> Wait[None]:
        if (yield from reader.read_object()):
            reader.rewind()
            yield from reader.drop("</tool_call>")

    def write(self, name: str, arguments: Arguments) -> str:
        return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'

    def rules(self, lark: Lark, tools: Tools, is_parallel: bool) -> dict[str, str]:
        call = _call_object(lark, tools, "arguments")
        rest = lark.rule(r'"\n"', call, r'"\n"', lark.marker("</tool_call>"))
        more = rf'("\n" {lark.marker("<tool_call>")} {rest})*' if is_parallel else ""
        return {"<tool_call>": lark.rule(rest, more)}


class Llama3(CallSyntax):
    """`{"name": "f", "parameters": {"x": 7}}`, which only a tool's name tells from an answer."""

    name = "llama3_json"
    openers = ("<|python_tag|>",)
    may_start_bare = True
    sample = r'\{"name": "probe", "parameters": \{"key"'

    def read(self, reader: CallReader, opener: str) -> Wait[None]:
        while (yield from reader.read_object(must_be_known=True)):
            reader.rewind()
            yield from reader.drop(";")

    def write(self, name: str, arguments: Arguments) -> str:
        return f'{{"name": "{name}", "parameters": {arguments}}}'

    def rules(self, lark: Lark, tools: Tools, is_parallel: bool) -> dict[str, str]:
        call = _call_object(lark, tools, "parameters")
        return {"<|python_tag|>": lark.rule(call, f'("; " {call})*' if is_parallel else "")}


class Mistral(CallSyntax):
    """`[TOOL_CALLS][{"name": "f", "arguments": {"x": 7}}]`. It reads the later forms too."""

    name = "mistral"
    openers = ("[TOOL_CALLS]",)
    other_markers = ("[CALL_ID]", "[ARGS]")
    sample = r'\[TOOL_CALLS\] ?\[\{"name": "probe"'

    def read(self, reader: CallReader, opener: str) -> Wait[None]:
        if (yield from reader.take("[")):
            while (yield from reader.read_object()):
                reader.rewind()
                if not (yield from reader.drop(",")):
                    yield from reader.drop("]")
                    return
            return
        yield from reader.take_all()
        name = yield from reader.take_all(ID_CHARACTERS + "_.:/-")
        if (yield from reader.take("[CALL_ID]")):  # the model's ids repeat, so ours replace them
            yield from reader.take_all(ID_CHARACTERS)
        yield from reader.take("[ARGS]")
        yield from reader.take_all()
        if name and (yield from reader.peek()) == "{":
            yield from reader.stream_call(name)

    def write(self, name: str, arguments: Arguments) -> str:
        return f'[TOOL_CALLS][{{"name": "{name}", "arguments": {arguments}}}]'

    def rules(self, lark: Lark, tools: Tools, is_parallel: bool) -> dict[str, str]:
        call = _call_object(lark, tools, "arguments")
        more = f'(", " {call})*' if is_parallel else ""
        return {"[TOOL_CALLS]": lark.rule(r"/ ?\[/", call, more, '"]"')}

    def make_id(self) -> str:
        return "".join(secrets.choice(ID_CHARACTERS) for _ in range(9))

    def spell_id(self, id: str) -> str:
        is_fit = re.fullmatch("[A-Za-z0-9]{9}", id)
        return id if is_fit else hashlib.sha256(id.encode()).hexdigest()[:9]


class LaterMistral(Mistral):
    """`[TOOL_CALLS]f[ARGS]{"x": 7}`, in some models with `[CALL_ID]` and an id after the name."""

    sample = r"\[TOOL_CALLS\]probe\["

    def rules(self, lark: Lark, tools: Tools, is_parallel: bool) -> dict[str, str]:
        id = f"({lark.marker('[CALL_ID]')} /[A-Za-z0-9]{{9}}/)?"
        head = lark.rule(id, lark.marker("[ARGS]"))
        call = lark.either(f"{literal(n)} {head} {lark.json(s)}" for n, s in tools.items())
        more = f"({lark.marker('[TOOL_CALLS]')} {call})*" if is_parallel else ""
        return {"[TOOL_CALLS]": lark.rule(call, more)}

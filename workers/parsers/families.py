"""The call syntaxes that there are."""

from ...ipc.replies import CallSyntaxName
from .calls import CallSyntax
from .mistral import Hermes, LaterMistral, Llama3, Mistral
from .qwen3_coder import Qwen3Coder

SYNTAXES: tuple[CallSyntax, ...] = (Hermes(), Qwen3Coder(), Mistral(), LaterMistral(), Llama3())


def syntax_named(name: CallSyntaxName) -> CallSyntax:
    return next(syntax for syntax in SYNTAXES if syntax.name == name)

"""Lists the reply formats."""

from ...ipc.replies import ReplyFormatName
from .hermes import HermesFormat
from .llama3 import Llama3Format
from .mistral import MistralArgsFormat, MistralFormat
from .qwen3_coder import Qwen3CoderFormat
from .reply_format import ReplyFormat

# A chat template gets the first whose `signature` it matches. Those that share a name parse alike.
REPLY_FORMATS: tuple[ReplyFormat, ...] = (
    HermesFormat(),
    Qwen3CoderFormat(),
    MistralFormat(),
    MistralArgsFormat(),
    Llama3Format(),
)


def format_named(name: ReplyFormatName) -> ReplyFormat:
    return next(format for format in REPLY_FORMATS if format.name == name)

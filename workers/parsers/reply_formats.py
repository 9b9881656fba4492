"""Lists the reply formats, and the ways to mark reasoning."""

from ...ipc.replies import ReplyFormatName, ThinkName
from ...ipc.settings import ReasoningParser, ToolCallParser
from .gemma4 import THOUGHT, Gemma4Format
from .glm import THINK_LINE, GlmFormat
from .harmony import CHANNELS, HarmonyFormat
from .hermes import HermesFormat
from .llama3 import Llama3Format
from .mistral import THINK_CHUNK, MistralArgsFormat, MistralFormat
from .qwen3_coder import Qwen3CoderFormat
from .reasoning import IMPLIED_THINK_TAGS, THINK_TAGS, ThinkBlock
from .reply_format import ReplyFormat

# A chat template gets the first whose `signature` it matches. Those that share a name parse alike.
REPLY_FORMATS: tuple[type[ReplyFormat], ...] = (
    HermesFormat,
    Qwen3CoderFormat,
    MistralFormat,
    MistralArgsFormat,
    Llama3Format,
    HarmonyFormat,
    Gemma4Format,
    GlmFormat,
)
THINK_BLOCKS: dict[str, ThinkBlock] = {
    think.name: think
    for think in (CHANNELS, THINK_TAGS, IMPLIED_THINK_TAGS, THINK_LINE, THINK_CHUNK, THOUGHT)
}
# What vLLM and SGLang call them.
FORMAT_ALIASES: dict[ToolCallParser, ReplyFormatName] = {
    "qwen": "hermes",
    "qwen25": "hermes",
    "qwen3_xml": "qwen3_coder",
    "llama3": "llama3_json",
    "openai": "harmony",
    "gpt-oss": "harmony",
    "glm45": "glm",
    "glm47": "glm",
}
THINK_ALIASES: dict[ReasoningParser, ThinkName] = {
    "deepseek-r1": "deepseek_r1",
    "qwen3-thinking": "deepseek_r1",
    "openai_gptoss": "harmony",
    "gpt-oss": "harmony",
    "glm45": "glm",
}


def formats_named(parser: ToolCallParser) -> list[type[ReplyFormat]]:
    name = FORMAT_ALIASES.get(parser, parser)
    return [format for format in REPLY_FORMATS if name in ("auto", format.name)]


def format_named(name: ReplyFormatName, think: ThinkName) -> ReplyFormat:
    return formats_named(name)[0](THINK_BLOCKS[think])


def choose_format(calls: type[ReplyFormat], parser: ReasoningParser, template: str) -> ReplyFormat:
    """Joins a syntax of calls with the reasoning that the flag names, or else the template uses."""
    named = THINK_BLOCKS.get(THINK_ALIASES.get(parser, parser))
    used = [t for t in (calls.usual_think, *THINK_BLOCKS.values()) if t.is_used_by(template)]
    think = named or (used[0] if used else None)
    if CHANNELS in (think, calls.usual_think):  # neither half of Harmony works without the other
        calls, think = HarmonyFormat, CHANNELS
    if think and (parser != "none" or think.is_control):
        return calls(think, may_think=True, splits_reasoning=parser != "none")
    return calls(calls.usual_think, may_think=False)

"""The request fields that chat and text completions share."""

from typing import Annotated, Any

from msgspec import Meta, Struct, json

from ...client.request import Options
from ...errors import ApiError
from ...http.wire import convert
from . import dialect

NumAlternatives = Annotated[int, Meta(ge=0, le=20)]

# Fields of OpenAI's, vLLM's and SGLang's that would change the reply and that we cannot
# honour, each with the values at which it asks for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "include_reasoning": (True,),
    "separate_reasoning": (True,),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "prompt_cache_retention": ("in_memory", "in-memory"),
    "suffix": ("",),
    "chat_template": (),
    "documents": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "use_beam_search": (False,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "structural_tag": (),
    "guided_whitespace_pattern": (),
    **dialect.UNSUPPORTED,
}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Streaming(Struct):
    stream_options: StreamOptions | None = None


def parse_stream_options(fields: dict[str, Any]) -> StreamOptions:
    return convert(fields, _Streaming).stream_options or StreamOptions()


def parse_options(fields: dict[str, Any]) -> Options:
    fields = dialect.respell(fields)
    for name, value in fields.items():
        refuse_unless(name, value, UNSUPPORTED.get(name, (value,)))
    options = convert(fields, Options)
    refuse_unless("best_of", fields.get("best_of", 1), (1, options.n))
    return options


def refuse_unless(name: str, value: Any, neutral: tuple[Any, ...]) -> None:
    if value not in neutral:
        allowed = " or ".join(json.encode(each).decode() for each in neutral) or "null"
        message = f"'{name}' is not supported; leave it out, or set it to {allowed}."
        raise ApiError(400, message, name, "unsupported_parameter")

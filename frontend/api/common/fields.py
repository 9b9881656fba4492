"""Reads the sampling fields that every API takes, and refuses those that we cannot honour."""

from typing import Annotated, Any, TypeVar

from msgspec import Meta, json

from ...client.request import Options
from ...errors import ApiError
from ...http.wire import Json, convert
from . import llamacpp_fields

Value = TypeVar("Value")
NumAlternatives = Annotated[int, Meta(ge=0, le=20)]

# Fields that we cannot honour, each with the values at which it asks for nothing.
Unsupported = dict[str, tuple[Any, ...]]

# Those of OpenAI's, vLLM's and SGLang's that would change the reply.
UNSUPPORTED: Unsupported = {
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
    **llamacpp_fields.UNSUPPORTED,
}


def parse_options(fields: Json) -> Options:
    fields = llamacpp_fields.respell(fields)
    refuse_unsupported(fields, UNSUPPORTED)
    options = convert(fields, Options)
    refuse_unless("best_of", fields.get("best_of", 1), (1, options.n))
    return options


def required(value: Value | None, field: str) -> Value:
    """Checks that a field is given, where only some uses of its object need it."""
    if value is None:
        raise ApiError.invalid(field, "it is required")
    return value


def refuse_unsupported(fields: Json, unsupported: Unsupported) -> None:
    for name, value in fields.items():
        if name in unsupported:
            refuse_unless(name, value, unsupported[name])


def refuse_unless(name: str, value: Any, neutral: tuple[Any, ...]) -> None:
    if value not in neutral:
        allowed = " or ".join(json.encode(each).decode() for each in neutral) or "null"
        message = f"'{name}' is not supported; leave it out, or set it to {allowed}."
        raise ApiError(400, message, name, "unsupported_parameter")

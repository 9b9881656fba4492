"""Errors in Anthropic's shape."""

from typing import Any

from ...errors import KINDS, ApiError

OWN_KINDS = KINDS | {413: "request_too_large", 503: "overloaded_error"}


def error_body(error: ApiError) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status < 500 else "api_error"
    message = str(error)
    if error.code == "context_length_exceeded":  # agents know an overflow by Anthropic's phrase
        count, limit = error.counts["n_prompt_tokens"], error.counts["n_ctx"]
        message = f"prompt is too long: {count} tokens > {limit - 1} maximum"
    return {
        "type": "error",
        "error": {"type": OWN_KINDS.get(error.status, kind), "message": message},
    }

"""Errors in llama.cpp's shape."""

from typing import Any

from ...errors import KINDS, ApiError

OWN_KINDS = KINDS | {501: "not_supported_error"}


def error_body(error: ApiError) -> dict[str, Any]:
    kind = OWN_KINDS.get(error.status, error.body()["error"]["type"])
    if error.code == "context_length_exceeded":
        kind = "exceed_context_size_error"
    return {"error": {"code": error.status, "message": str(error), "type": kind} | error.counts}

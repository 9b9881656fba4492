"""The errors that reach a client."""

from typing import Any, Self

KINDS = {401: "authentication_error", 404: "not_found_error", 503: "unavailable_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.counts: dict[str, int] = {}  # further fields of the body

    @classmethod
    def invalid(cls, param: str, problem: str) -> Self:
        return cls(400, f"Invalid '{param}': {problem}", param)

    @classmethod
    def too_long(
        cls, param: str, num_tokens: int, context_length: int, is_exact: bool = True
    ) -> Self:
        count = f"{'' if is_exact else 'at least '}{num_tokens} tokens"
        # Clients recognise an overflow by these phrases of OpenAI's and llama.cpp's.
        message = (
            f"This model's maximum context length is {context_length} tokens, and '{param}' has "
            f"{count}. With a reply, that exceeds the available context size; shorten it."
        )
        error = cls(400, message, param, "context_length_exceeded")
        error.counts = {"n_prompt_tokens": num_tokens, "n_ctx": context_length}
        return error

    def body(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = KINDS.get(self.status, kind)
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error | self.counts}

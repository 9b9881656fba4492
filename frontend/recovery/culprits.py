"""The requests that were found to crash workers, which their clients will send again."""

from msgspec import msgpack
from msgspec.structs import replace

from ...ipc.sequences import Generate
from ..errors import ApiError
from .backlog import MAX_STRIKES

REFUSAL_SECONDS = 600.0


class Culprits:
    def __init__(self) -> None:
        self._until: dict[int, float] = {}

    def add(self, request: Generate, now: float) -> None:
        self._until[_fingerprint(request)] = now + REFUSAL_SECONDS

    def has(self, request: Generate, now: float) -> bool:
        self._until = {key: until for key, until in self._until.items() if until > now}
        return bool(self._until) and _fingerprint(request) in self._until


def culprit_error() -> ApiError:
    message = (
        f"A worker crashed {MAX_STRIKES} times in a row while it ran this request, also with no "
        f"other beside it. The request is refused for {REFUSAL_SECONDS / 60:.0f} minutes; "
        "the server's log says how the worker ended."
    )
    return ApiError(500, message, code="worker_crashed")


def _fingerprint(request: Generate) -> int:
    """Of all that a retry repeats. Any option may be the cause, and others may share the prompt."""
    sampling = replace(request.sampling, seed=0, choice=0)
    return hash(msgpack.encode(replace(request, id=0, sampling=sampling)))

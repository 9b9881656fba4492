"""Remembers the requests that were found to crash workers, since clients send them again.

After one crash all sequences go on together. Those that meet a second without progress are
suspects, and each is tried with a replica to itself. One that crashes it twice there is a culprit.
"""

from msgspec import msgpack
from msgspec.structs import replace

from ...ipc.sequences import Generate
from ..errors import ApiError

SUSPECT_CRASHES = 2
CULPRIT_CRASHES = 4
REFUSAL_SECONDS = 600.0


class Culprits:
    def __init__(self) -> None:
        self._until: dict[int, float] = {}

    def add(self, message: Generate, now: float) -> None:
        self._until[_fingerprint(message)] = now + REFUSAL_SECONDS

    def has(self, message: Generate, now: float) -> bool:
        self._until = {key: until for key, until in self._until.items() if until > now}
        return bool(self._until) and _fingerprint(message) in self._until


def culprit_error() -> ApiError:
    message = (
        f"A worker crashed {CULPRIT_CRASHES} times in a row while it ran this request, also with "
        f"no other beside it. The request is refused for {REFUSAL_SECONDS / 60:.0f} minutes; "
        "the server's log says how the worker ended."
    )
    return ApiError(500, message, code="worker_crashed")


def _fingerprint(message: Generate) -> int:
    """Hashes all that a retry repeats, since any option may be the cause."""
    sampling = replace(message.sampling, seed=0, choice=0)
    return hash(msgpack.encode(replace(message, id=0, sampling=sampling)))

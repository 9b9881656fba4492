"""The latest requests, as `/v1/requests` and the log tell of them."""

from collections import defaultdict, deque
from datetime import UTC, datetime
from itertools import islice

from aiohttp import web
from msgspec import Struct

from .record import Record
from .timings import milliseconds
from .tracker import NUM_RECENT

CLIENT_LEFT = 499  # nginx's status for it
MAX_PATH_LENGTH = 200


class Entry(Struct, kw_only=True):
    """It holds nothing of the body or the query, and no error's message, which may quote them."""

    id: str
    ts: str
    method: str
    path: str
    status: int
    model: str
    stream: bool
    duration_ms: float
    queue_ms: float | None
    ttft_ms: float | None
    prompt_tokens: int | None
    cached_tokens: int | None
    completion_tokens: int | None
    error: str | None

    def line(self) -> str:
        named = (f"{name}={v}" for name in _LOGGED if (v := getattr(self, name)) is not None)
        return f"{self.method} {self.path} {self.status} {' '.join(named)}"


_LOGGED = (
    *("id", "duration_ms", "queue_ms", "ttft_ms"),
    *("prompt_tokens", "cached_tokens", "completion_tokens", "error"),
)


def make_entry(request: web.Request, record: Record, status: int, model: str, now: float) -> Entry:
    """A stream that went wrong after its 200 gets the status that it would have had."""
    error = None
    if record.error is not None:
        body = record.error.body()["error"]
        status, error = record.error.status, record.error.code or body["type"]
    elif status == CLIENT_LEFT or record.outcome == "aborted":
        status, error = CLIENT_LEFT, "client_disconnected"
    path = request.rel_url.raw_path[:MAX_PATH_LENGTH].encode("unicode_escape").decode()
    generates = bool(record.timelines)
    return Entry(
        id=record.id,
        ts=datetime.now(UTC).isoformat(timespec="milliseconds"),
        method=request.method,
        path=path,
        status=status,
        model=model,
        stream=record.stream,
        duration_ms=milliseconds(now - record.arrived_at),
        queue_ms=None if record.queue_seconds is None else milliseconds(record.queue_seconds),
        ttft_ms=record.first_at and milliseconds(record.first_at - record.arrived_at),
        prompt_tokens=record.num_prompt_tokens if generates else None,
        cached_tokens=record.num_cached_tokens if generates else None,
        completion_tokens=record.num_completion_tokens if generates else None,
        error=error,
    )


class History:
    """Each tenant has a ring and a cursor of its own, so none learns of another's traffic."""

    def __init__(self) -> None:
        self._rings: dict[str, deque[Entry]] = defaultdict(lambda: deque(maxlen=NUM_RECENT))
        self._counts: dict[str, int] = defaultdict(int)

    def add(self, tenant: str, entry: Entry) -> None:
        self._rings[tenant].append(entry)
        self._counts[tenant] += 1

    def read(self, tenant: str, since: int, limit: int) -> tuple[list[Entry], int]:
        """The oldest entries from number `since` on, and the number of the one after them."""
        ring, count = self._rings[tenant], self._counts[tenant]
        oldest = count - len(ring)
        # A cursor from the future is from before a restart.
        start = oldest if since > count else max(since, oldest)
        entries = list(islice(ring, start - oldest, start - oldest + limit))
        return entries, start + len(entries)

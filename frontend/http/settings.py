"""What the flags say about who reaches the server over HTTP, and with how much."""

from dataclasses import dataclass, field

ANY_ORIGIN = "*"


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    api_keys: list[str] = field(default_factory=list, repr=False)
    cors_origins: list[str] = field(default_factory=list)
    max_queued_requests: int = 4096
    client_timeout: float = 30
    sse_ping_interval: int = 30

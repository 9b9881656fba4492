"""All that a soak observes, as plain data for the checks."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from .cases import Json
from .replies import ParsedReply

Kind = Literal["kept", "left", "bad"]


@dataclass
class Sent:
    id: str  # its X-Request-Id
    kind: Kind
    name: str
    reply: ParsedReply | None = None
    problem: str | None = None
    num_kills: int = 0  # while it was open


@dataclass
class Kill:
    worker: str
    seconds: float | None  # until a new worker served; None if none did


@dataclass
class Idle:
    """The server with nothing to do."""

    stats: Json
    pins: list[tuple[str, int]]  # names and tokens
    descriptors: Counter[str]  # by process and kind
    files: set[str]  # temporary ones
    processes: Counter[str]


@dataclass
class Burst:
    connections: int
    served: int = 0
    refused: int = 0
    problems: list[str] = field(default_factory=list)
    health_ms: list[float] = field(default_factory=list)  # infinite where the answer was no 200


@dataclass
class Findings:
    solo: dict[str, ParsedReply]  # by the case's name
    sent: list[Sent]
    kills: list[Kill]
    listed: list[Json]  # what /v1/requests said of the traffic
    before: Idle
    after: Idle  # the traffic
    at_end: Idle  # after the burst too
    memory: dict[str, list[int]]  # by process, in bytes, evenly over the time that is judged
    burst: Burst
    whole_pool: str | None  # why a prompt that needs every page was not served
    left_behind: list[str]  # processes and files, once the server has stopped
    log: list[str]


@dataclass
class Probe:
    """One request of key B, for one token."""

    seconds: float
    tokens_meanwhile: int  # computed or generated, other than its own


@dataclass
class Trial:
    """One load of key A, and how key B fared beside it."""

    name: str
    refusals: tuple[int, ...]  # the statuses that A may get, other than 200
    statuses: Counter[int] = field(default_factory=Counter)  # of A's requests that ended
    probes: list[Probe] = field(default_factory=list)  # the first is sent as the load begins
    lost_tokens: int = 0  # of those that B had cached
    growth: dict[str, int] = field(default_factory=dict)  # by process, in bytes, at its peak
    health_ms: list[float] = field(default_factory=list)
    problems_of_a: list[str] = field(default_factory=list)
    problems_of_b: list[str] = field(default_factory=list)

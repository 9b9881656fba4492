"""The flags that say who reaches the server over HTTP."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field

from .files import read_api_keys
from .values import whole


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    sse_ping_interval: int
    api_keys: list[str] = field(repr=False)


def add_http_flags(add: Callable[..., object]) -> None:
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=whole(0, 65535), default=8000, help="0 picks a free one (default: 8000)")
    repeatable = {"action": "append", "default": []}
    add("--api-key", **repeatable, metavar="KEY", help="a key that clients must send; repeatable")
    add("--api-key-file", **repeatable, metavar="FILE", help="a file with one key on each line")
    add(
        "--sse-ping-interval",
        type=whole(-1),
        default=30,
        metavar="SECONDS",
        help="ping a stream that has been silent this long; -1 and 0 are off (default: 30)",
    )


def read_http_flags(flags: argparse.Namespace) -> HttpSettings:
    return HttpSettings(
        sse_ping_interval=flags.sse_ping_interval,
        api_keys=[] if flags.node_rank else read_api_keys(flags.api_key, flags.api_key_file),
    )

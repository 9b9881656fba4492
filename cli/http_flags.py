"""The flags that say who reaches the server over HTTP."""

import argparse
import contextlib
from collections.abc import Callable
from urllib.parse import urlsplit

from ..frontend.http.settings import ANY_ORIGIN, HttpSettings
from .files import read_api_keys
from .values import positive, whole

DEFAULT = HttpSettings()
DEFAULT_PORTS = {"http": 80, "https": 443}


def add_http_flags(add: Callable[..., object]) -> None:
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=whole(0, 65535), default=8000, help="0 picks a free one (default: 8000)")
    repeatable = {"action": "append", "default": []}
    add("--api-key", **repeatable, metavar="KEY", help="a key that clients must send; repeatable")
    add("--api-key-file", **repeatable, metavar="FILE", help="a file with one key on each line")
    add(
        "--cors-origins",
        type=_origins,
        action="extend",
        default=[],
        metavar="ORIGINS",
        help="sites whose pages may use the server, as in https://a.example,http://b:81; or *",
    )
    add(
        "--max-queued-requests",
        type=whole(0),
        default=DEFAULT.max_queued_requests,
        metavar="N",
        help="answer 429 when this many requests wait for their turn (default: %(default)s)",
    )
    add(
        "--client-timeout",
        type=positive(86_400),
        default=DEFAULT.client_timeout,
        metavar="SECONDS",
        help="drop a client that stalls this long in sending or reading (default: %(default)s)",
    )
    add(
        "--sse-ping-interval",
        type=whole(-1),
        default=DEFAULT.sse_ping_interval,
        metavar="SECONDS",
        help="ping a stream that has been silent this long; -1 and 0 are off (default: 30)",
    )


def read_http_flags(flags: argparse.Namespace) -> HttpSettings:
    return HttpSettings(
        cors_origins=flags.cors_origins,
        max_queued_requests=flags.max_queued_requests,
        client_timeout=flags.client_timeout,
        sse_ping_interval=flags.sse_ping_interval,
        api_keys=[] if flags.node_rank else read_api_keys(flags.api_key, flags.api_key_file),
    )


def _origins(text: str) -> list[str]:
    return [_origin(each.strip()) for each in text.split(",")]


def _origin(text: str) -> str:
    """Spelled as browsers send it."""
    if text in (ANY_ORIGIN, "null", "file://"):  # a local file's, in a browser or in Electron
        return text
    with contextlib.suppress(ValueError):
        url = urlsplit(text.lower())
        origin = f"{url.scheme}://{url.netloc}"
        is_plain = text.isascii() and set(text).isdisjoint("*@ ")
        if url.hostname and is_plain and text.lower().removesuffix("/") == origin:
            is_usual = url.port == DEFAULT_PORTS.get(url.scheme)
            return origin.removesuffix(f":{url.port}") if is_usual else origin
    raise argparse.ArgumentTypeError(f"{text!r} is neither SCHEME://HOST[:PORT] in ASCII, nor *")

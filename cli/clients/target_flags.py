"""The flags that say how to reach a server."""

import argparse
import os
from typing import Any, get_args

from msgspec import DecodeError, json
from yarl import URL

from ...frontend.http.keyring import KEY_VARIABLES
from ...scripts.client.client import Endpoint, Target, checked_key
from ...scripts.client.errors import CommandError
from ..values import AddFlag, between, text

DEFAULT_URL = "http://127.0.0.1:8000"
OWN_HOSTS = ("127.0.0.1", "::1", "localhost", "0.0.0.0")
MAX_CLIENTS = 100_000
MAX_COUNT = 10**9


def add_target_flags(add: AddFlag) -> None:
    add("--url", type=api_root, help=f"with or without /v1 (default: {DEFAULT_URL})")
    add("--api-key", metavar="KEY", help="sent as a bearer token")
    add("--api-key-env", metavar="NAME", help="take the key from this environment variable")
    add(
        "--extra-body",
        type=_body_fields,
        default={},
        metavar="JSON",
        help="""fields for every request, as in '{"top_p": 0.9}'; null takes a field out""",
    )


def add_request_flags(add: AddFlag) -> None:
    add("--endpoint", choices=get_args(Endpoint), default="chat", help="(default: %(default)s)")
    add(
        "--timeout",
        type=between(0.001, 10**6),
        default=Target.timeout,
        metavar="SECONDS",
        help="a request that takes longer fails (default: %(default)g)",
    )


def read_target(flags: argparse.Namespace, fields: dict[str, Any]) -> Target:
    key = flags.api_key
    if flags.api_key_env is not None:
        if key is not None:
            raise CommandError("give --api-key or --api-key-env, not both")
        if not (key := os.environ.get(flags.api_key_env)):
            raise CommandError(
                f"--api-key-env names {flags.api_key_env}, which is empty or not set"
            )
    url = flags.url or api_root(DEFAULT_URL)
    if key is None and URL(url).host in OWN_HOSTS:
        key = _server_key()
    return Target(
        url=url,
        model=flags.model,
        endpoint=flags.endpoint,
        api_key=key and checked_key(key),
        timeout=flags.timeout,
        fields={name: value for name, value in fields.items() if value is not None}
        | flags.extra_body,
    )


def _server_key() -> str | None:
    """A key of the server that these variables would close. Other machines never get it."""
    lists = filter(None, map(os.environ.get, KEY_VARIABLES))
    return next((keys.partition(",")[0].strip() for keys in lists), None)


def api_root(given: str) -> str:
    try:
        url = URL(text(given if "://" in given else f"http://{given}").strip())
        is_http = url.scheme in ("http", "https") and url.host and " " not in url.host and url.port
    except ValueError:
        is_http = False
    if not is_http:
        raise argparse.ArgumentTypeError(f"{given!r} is not an http or https URL")
    if url.user or url.password or url.query_string or url.fragment:
        raise argparse.ArgumentTypeError("takes no user, password or query; use --api-key")
    if url.path.rstrip("/").endswith("/completions"):
        raise argparse.ArgumentTypeError("stop at /v1: the route is added to it")
    root = str(url).rstrip("/")
    return root if "v1" in url.parts else f"{root}/v1"


def _body_fields(given: str) -> dict[str, Any]:
    try:
        fields = json.decode(text(given), type=dict[str, Any])
    except DecodeError as error:
        raise argparse.ArgumentTypeError(f"is not a JSON object: {error}") from None
    for name in ("messages", "prompt", "stream", "n"):
        if name in fields:
            raise argparse.ArgumentTypeError(f"cannot set {name!r}, which this command sets itself")
    return fields

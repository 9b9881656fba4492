"""JSON over HTTP, for every API."""

import logging
import re
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from .errors import ApiError

MAX_BODY_BYTES = 32 * 2**20

Body = TypeVar("Body")

_PLACE = re.compile(r"(?P<problem>.*) - at (?:`key` in )?`\$\.(?P<path>.*)`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")


async def read_fields(request: web.Request) -> dict[str, Any]:
    """The body's fields, without those that are null, which stands for the default."""
    try:
        body = msgspec.json.decode((await request.read()).removeprefix(b"\xef\xbb\xbf"))
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(413, f"The body is larger than {MAX_BODY_BYTES} bytes.") from None
    except web.RequestPayloadError:
        raise ApiError(400, "The body is not encoded as its headers say.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return {name: value for name, value in body.items() if value is not None}


def read_query(request: web.Request) -> dict[str, Any]:
    if not request.raw_path.isascii():  # bytes that are no UTF-8 would not pass for text later
        raise ApiError(400, "The URL has characters that must be percent-encoded.")
    return dict(request.query)


def server_log() -> logging.Logger:
    """A log for aiohttp that leaves out malformed requests, whose senders get a 400."""

    def is_our_fault(record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        return not isinstance(error, HttpProcessingError | web.RequestPayloadError)

    log = logging.getLogger("aiohttp.server")
    log.addFilter(is_our_fault)
    return log


def convert(fields: dict[str, Any], kind: type[Body], strict: bool = True) -> Body:
    """Check types and ranges; a 400 names the field at fault. `strict` takes no "1" for 1."""
    try:
        return msgspec.convert(fields, kind, str_keys=True, strict=strict)
    except msgspec.ValidationError as error:
        if match := _PLACE.fullmatch(str(error)):
            raise ApiError.invalid(match["path"].removesuffix("[...]"), match["problem"]) from None
        if match := _MISSING.fullmatch(str(error)):
            raise ApiError.invalid(match[1], "it is required") from None
        raise ApiError(400, str(error)) from None


def json_response(body: object, status: int = 200) -> web.Response:
    data = msgspec.json.encode(body)
    return web.Response(body=data, status=status, content_type="application/json")

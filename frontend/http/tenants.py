"""Tells who sent a request. Past this module an API key exists only as a digest."""

import hashlib
import hmac
from collections.abc import Iterable
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import json

from ..errors import ApiError
from ..page.routes import is_page_path

HEALTH_PATHS = ("/health", "/v1/health")

_DIGESTS = web.AppKey("key digests", list[str])


@dataclass(frozen=True)
class Tenant:
    id: str = ""  # the digest of its key; empty on a server without keys

    def namespace(self, salt: str | None) -> str:
        """Caches on disk are found by this, so it must not change between releases."""
        return _digest("namespace", self.id, salt) if self.id or salt else ""

    def user(self, name: str | None) -> str:
        return _digest("user", self.id, name)[:16]


_TENANT = web.RequestKey("tenant", Tenant)


def require_keys(app: web.Application, keys: Iterable[str]) -> None:
    """For every route of the app, present or future. Without keys, everyone is the same tenant."""
    app[_DIGESTS] = [_key_digest(key) for key in keys]
    app.middlewares.append(_authenticate)


def tenant_of(request: web.Request) -> Tenant:
    if not (digests := request.app[_DIGESTS]):
        return Tenant()
    if _TENANT not in request:
        request[_TENANT] = _identify(request, digests)
    return request[_TENANT]


def _identify(request: web.Request, digests: list[str]) -> Tenant:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    given = [bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    for digest in map(_key_digest, given):
        if sum(hmac.compare_digest(digest, each) for each in digests):  # with no early exit
            return Tenant(digest)
    problem = "The API key is not valid" if any(given) else "An API key is needed"
    advice = "send one as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
    error = ApiError(401, f"{problem}; {advice}.", code="invalid_api_key")
    error.headers["WWW-Authenticate"] = "Bearer"
    raise error


def is_open(request: web.Request) -> bool:
    """To anyone, since it shows nothing of the server's users and starts no work."""
    return request.path in HEALTH_PATHS or is_page_path(request.path)


@web.middleware
async def _authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
    if not is_open(request):
        tenant_of(request)
    return await handler(request)


def _key_digest(key: str) -> str:
    return hashlib.sha256(b"stoker key " + key.strip().encode(errors="surrogateescape")).hexdigest()


def _digest(*parts: str | None) -> str:
    return hashlib.sha256(json.encode(parts)).hexdigest()

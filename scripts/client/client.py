"""Talks to an OpenAI-compatible server."""

import asyncio
import errno
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any, Literal

import aiohttp
from msgspec import DecodeError, Struct, json

from .chunks import ReplyReader, Watcher, error_message
from .errors import CommandError, KeyNeededError, RequestError
from .exchange import Exchange, Message, RequestSpec, now, text_of

SECONDS_TO_ANSWER = 10.0  # for routes that compute nothing
SECONDS_TO_CLOSE = 1.0  # after [DONE], for the connection to be of use again
MAX_ERROR_BYTES = 65536

Endpoint = Literal["chat", "completions"]


@dataclass(frozen=True, kw_only=True)
class Target:
    """Where requests go, and what all of them carry."""

    url: str  # of the API's root, which usually ends in /v1
    model: str | None = None
    endpoint: Endpoint = "chat"
    api_key: str | None = None
    timeout: float | None = 600.0
    fields: dict[str, Any] = field(default_factory=dict)  # for every body; None takes one out


def checked_key(given: str) -> str:
    key = given.strip()
    if not (key.isascii() and key.isprintable()):
        raise CommandError("the API key has a character that cannot go in a header")
    return key


class _ModelEntry(Struct):
    id: str


class _ModelList(Struct):
    data: list[_ModelEntry]


class Client:
    def __init__(self, target: Target, session: aiohttp.ClientSession) -> None:
        self.target = target
        self.model = target.model or ""
        self._session = session

    async def get(self, route: str) -> tuple[int, bytes]:
        url = f"{self.target.url}/{route}"
        async with (
            _failures(SECONDS_TO_ANSWER),
            self._session.get(url, allow_redirects=False) as response,
        ):
            return response.status, await response.read()

    async def discover(self) -> None:
        """Checks that the server is there, and finds its model's name unless that is given."""
        url = self.target.url
        try:
            status, body = await self.get("models")
        except RequestError as error:
            raise CommandError(f"cannot reach {url}: {error.detail}") from None
        if self.model and (status != HTTPStatus.UNAUTHORIZED or self.target.api_key):
            return
        if status != HTTPStatus.OK:
            hints = {401: "; check --api-key", 404: "; check --url, or give --model"}
            said = self._without_key(error_message(body))
            kind = KeyNeededError if status == HTTPStatus.UNAUTHORIZED else CommandError
            raise kind(f"{url}/models answered {status} ({said}){hints.get(status, '')}")
        try:
            self.model = json.decode(body, type=_ModelList).data[0].id
        except (DecodeError, UnicodeError, IndexError):
            raise CommandError(
                f"{url}/models lists no model; check --url, or give --model"
            ) from None

    async def send(
        self, request: RequestSpec, due: float | None = None, watch: Watcher | None = None
    ) -> tuple[Exchange, str]:
        """The exchange and the answer's text. A failure is written into the exchange."""
        body = self._body(request)
        words = sum(len(text_of(each).split()) for each in request.messages)
        exchange = Exchange(due=now() if due is None else due, prompt_tokens=words)
        try:
            async with _failures(self.target.timeout), await self._post(body) as response:
                return exchange, await _read_reply(response, exchange, watch)
        except RequestError as error:
            exchange.ended = now()
            exchange.cause, exchange.detail = error.cause, self._without_key(error.detail)
            return exchange, ""

    def _body(self, request: RequestSpec) -> bytes:
        is_chat = self.target.endpoint == "chat"
        body = {
            "model": self.model,
            "messages": request.messages if is_chat else None,
            "prompt": None if is_chat else _flatten(request.messages),
            "tools": request.tools,
            "max_tokens": request.max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        } | self.target.fields
        return json.encode({name: value for name, value in body.items() if value is not None})

    async def _post(self, body: bytes) -> aiohttp.ClientResponse:
        route = "chat/completions" if self.target.endpoint == "chat" else "completions"
        while True:
            connection = SimpleNamespace(is_reused=False)
            try:
                return await self._session.post(
                    f"{self.target.url}/{route}",
                    data=aiohttp.BytesPayload(body, content_type="application/json"),
                    allow_redirects=False,
                    trace_request_ctx=connection,
                )
            except aiohttp.ClientConnectionError:
                # A server may close an idle connection just as we take it up. That is no failure.
                if not connection.is_reused:
                    raise

    def _without_key(self, text: str) -> str:
        return text.replace(self.target.api_key, "***") if self.target.api_key else text


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Client]:
    async def on_reuse(_session: object, context: SimpleNamespace, _details: object) -> None:
        if context.trace_request_ctx:
            context.trace_request_ctx.is_reused = True

    tracing = aiohttp.TraceConfig()
    tracing.on_connection_reuseconn.append(on_reuse)
    headers = {"Accept-Encoding": "identity"}  # a compressor would hold tokens back
    if target.api_key:
        headers["Authorization"] = f"Bearer {target.api_key}"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),  # a balancer's cookie would pin all to one replica
        headers=headers,
        trace_configs=[tracing],
    ) as session:
        client = Client(target, session)
        await client.discover()
        yield client


async def _read_reply(
    response: aiohttp.ClientResponse, exchange: Exchange, watch: Watcher | None
) -> str:
    if response.status != HTTPStatus.OK:
        detail = error_message(await response.content.read(MAX_ERROR_BYTES))
        raise RequestError(f"HTTP {response.status}", detail or response.reason or "")
    if response.content_type in ("application/json", "text/html"):
        detail = error_message(await response.content.read(MAX_ERROR_BYTES))
        raise RequestError("not a stream", f"{response.content_type}: {detail}")
    reader = ReplyReader(exchange, watch)
    while not reader.is_done and (received := await response.content.readany()):
        reader.feed(received, now())
    exchange.ended = now()
    if not response.content.at_eof():
        with suppress(TimeoutError, aiohttp.ClientError):
            await asyncio.wait_for(response.content.read(), SECONDS_TO_CLOSE)
    return reader.finish(exchange.ended)


@asynccontextmanager
async def _failures(seconds: float | None) -> AsyncIterator[None]:
    """Sets a time limit, and turns each way to fail into a `RequestError`."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise RequestError("timeout", f"no complete reply in {seconds:g} s") from None
    except aiohttp.ClientConnectorError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL):
            raise RequestError("client out of sockets", os.strerror(error.errno)) from None
        is_refused = error.errno == errno.ECONNREFUSED
        detail = "connection refused" if is_refused else str(error.strerror or error.os_error)
        raise RequestError("cannot connect", detail) from None
    except aiohttp.ClientPayloadError:
        raise RequestError("cut stream", "the connection closed during the reply") from None
    except (aiohttp.ClientError, OSError) as error:
        detail = error_message(str(error).encode(errors="replace"))
        raise RequestError("connection lost", detail or type(error).__name__) from None


def _flatten(messages: list[Message]) -> str:
    """Joins messages into a prompt. An answer follows without a break, so its KV is reused."""
    return text_of(messages[0]) + "".join(
        ("" if each["role"] == "assistant" else "\n") + text_of(each) for each in messages[1:]
    )

"""The routes of Anthropic's API."""

import re

from aiohttp import web

from ...client.client import EngineClient
from ...http.streaming import parse_delivery
from ...http.tenants import tenant_of
from ...http.wire import json_response, read_fields, translate
from ...stats.record import RECORD, record_of
from ..common.caching import parse_caller
from ..common.queueing import queued
from .messages import omits_thinking, parse_conversation, parse_message
from .reply import MessageReply

# Those whose errors have Anthropic's shape.
ANTHROPIC_PATHS = re.compile(r"/v1/messages(/.*)?", re.DOTALL)


class AnthropicRoutes:
    def __init__(self, client: EngineClient, model_name: str) -> None:
        self._client = client
        self._model_name = model_name

    def add_to(self, app: web.Application) -> None:
        app.router.add_post("/v1/messages", queued(self.message))
        app.router.add_post("/v1/messages/count_tokens", self.count_tokens)
        app.on_response_prepare.append(_add_id)

    async def message(self, http: web.Request) -> web.StreamResponse:
        fields = await read_fields(http)
        request = await translate(http, parse_message, fields, tenant_of(http))
        delivery = parse_delivery(fields)
        async with self._client.generate(request, record_of(http)) as generation:
            reply = MessageReply(self._model_name, generation, omits_thinking(fields))
            return await reply.send(http, delivery)

    async def count_tokens(self, http: web.Request) -> web.Response:
        fields = await read_fields(http)
        chat = await translate(http, parse_conversation, fields)
        caller = parse_caller(fields, tenant_of(http))
        chat.breakpoints = []
        count = await self._client.count_tokens(chat, caller.namespace)
        return json_response({"input_tokens": count})


async def _add_id(request: web.Request, response: web.StreamResponse) -> None:
    """Under the name that Anthropic's SDKs look for."""
    if ANTHROPIC_PATHS.fullmatch(request.path) and (record := request.get(RECORD)):
        response.headers["Request-Id"] = record.id

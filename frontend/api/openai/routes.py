"""The routes of the OpenAI API."""

import time
from typing import Any

from aiohttp import web

from ...client.client import EngineClient
from ...client.request import Request
from ...http.streaming import parse_delivery
from ...http.tenants import tenant_of
from ...http.wire import json_response, read_fields, translate
from ...stats.record import record_of
from ..common.fields import parse_stream_options
from ..common.queueing import queued
from .chat import parse_chat
from .chat_reply import ChatReply
from .completions import CompletionReply, parse_completion
from .reply import Reply


class OpenAIRoutes:
    def __init__(self, client: EngineClient, model_name: str) -> None:
        self._client = client
        self._model_name = model_name
        self._started_at = int(time.time())

    def add_to(self, router: web.UrlDispatcher) -> None:
        router.add_get("/v1/models", self.models)
        router.add_get("/models", self.models)
        router.add_get("/v1/models/{name:.+}", self.model)
        router.add_post("/v1/chat/completions", queued(self.chat))
        router.add_post("/chat/completions", queued(self.chat))
        router.add_post("/v1/completions", queued(self.completion))

    async def models(self, _: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._describe_model()]})

    async def model(self, _: web.Request) -> web.Response:
        return json_response(self._describe_model())

    async def chat(self, http: web.Request) -> web.StreamResponse:
        fields = await read_fields(http)
        request = await translate(http, parse_chat, fields, tenant_of(http))
        return await self._answer(http, fields, request, ChatReply)

    async def completion(self, http: web.Request) -> web.StreamResponse:
        fields = await read_fields(http)
        request = await translate(http, parse_completion, fields, tenant_of(http))
        return await self._answer(http, fields, request, CompletionReply)

    async def _answer(
        self, http: web.Request, fields: dict[str, Any], request: Request, kind: type[Reply]
    ) -> web.StreamResponse:
        delivery, options = parse_delivery(fields), parse_stream_options(fields)
        started = self._client.generate(request, record_of(http), delivery.reports_progress)
        async with started as generation:
            return await kind(self._model_name, request, generation).send(http, delivery, options)

    def _describe_model(self) -> dict[str, Any]:
        engine = self._client.model().engine
        return {
            "id": self._model_name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "stoker",
            "max_model_len": engine.context_length,
            "meta": {"n_ctx": engine.context_length, "n_vocab": engine.vocab_size},  # llama.cpp's
        }

"""The routes of the OpenAI API."""

import time
from typing import Any

from aiohttp import web

from ...client.request import Request
from ...http.queueing import queued
from ...http.streaming import parse_delivery
from ...http.tenants import tenant_of
from ...http.wire import json_response, read_fields, translate
from ..common.base import Api
from .chat import parse_chat
from .chat_reply import ChatReply
from .completions import CompletionReply, parse_completion
from .reply import OpenAIReply, parse_stream_options


class OpenAIApi(Api):
    def add_to(self, app: web.Application) -> None:
        self._started_at = int(time.time())
        app.router.add_get("/v1/models", self.models)
        app.router.add_get("/models", self.models)
        app.router.add_get("/v1/models/{name:.+}", self.model)
        app.router.add_post("/v1/chat/completions", queued(self.chat))
        app.router.add_post("/chat/completions", queued(self.chat))
        app.router.add_post("/v1/completions", queued(self.completion))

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
        self, http: web.Request, fields: dict[str, Any], request: Request, kind: type[OpenAIReply]
    ) -> web.StreamResponse:
        delivery, options = parse_delivery(fields), parse_stream_options(fields)
        request.reports_progress = delivery.reports_progress
        async with self._generate(http, request) as generation:
            return await kind(self._settings.model_name, generation).send(http, delivery, options)

    def _describe_model(self) -> dict[str, Any]:
        engine = self._client.model().engine
        return {
            "id": self._settings.model_name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "stoker",
            "max_model_len": engine.context_length,
            "meta": {"n_ctx": engine.context_length, "n_vocab": engine.vocab_size},  # llama.cpp's
        }

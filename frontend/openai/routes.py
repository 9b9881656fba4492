"""The routes of the OpenAI API."""

import time
from typing import Any

from aiohttp import web

from ..pipeline import Pipeline
from ..tenants import tenant_of
from ..wire import json_response, read_fields
from .chat import ChatReply, parse_chat
from .completions import CompletionReply, parse_completion
from .fields import parse_streaming


class OpenAIRoutes:
    def __init__(self, pipeline: Pipeline, model_name: str) -> None:
        self._pipeline = pipeline
        self._model_name = model_name
        self._started_at = int(time.time())

    def add_to(self, router: web.UrlDispatcher) -> None:
        router.add_get("/v1/models", self.models)
        router.add_get("/v1/models/{name:.+}", self.model)
        router.add_post("/v1/chat/completions", self.chat)
        router.add_post("/chat/completions", self.chat)
        router.add_post("/v1/completions", self.completion)

    async def models(self, _: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._describe_model()]})

    async def model(self, _: web.Request) -> web.Response:
        return json_response(self._describe_model())

    async def chat(self, http: web.Request) -> web.StreamResponse:
        fields = await read_fields(http)
        request, streaming = parse_chat(fields, tenant_of(http)), parse_streaming(fields)
        async with self._pipeline.generate(request) as generation:
            return await ChatReply(self._model_name, request, generation).send(http, streaming)

    async def completion(self, http: web.Request) -> web.StreamResponse:
        fields = await read_fields(http)
        request, streaming = parse_completion(fields, tenant_of(http)), parse_streaming(fields)
        async with self._pipeline.generate(request) as generation:
            reply = CompletionReply(self._model_name, request, generation)
            return await reply.send(http, streaming)

    def _describe_model(self) -> dict[str, Any]:
        return {
            "id": self._model_name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "stoker",
            "max_model_len": self._pipeline.model().engine.context_length,
        }

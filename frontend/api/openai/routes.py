"""The routes of the OpenAI API."""

import time
from collections.abc import Callable
from functools import partial

from aiohttp import web

from ...client.request import Request
from ...http.queueing import queued
from ...http.tenants import Tenant
from ...http.wire import Json, json_response
from ..common.base import Api
from .chat import parse_chat
from .chat_reply import ChatReply
from .completions import CompletionReply, parse_completion
from .reply import OpenAIReply, parse_stream_options


class OpenAIApi(Api):
    def add_to(self, app: web.Application) -> None:
        self._started_at = int(time.time())
        chat = queued(partial(self._answer, parse_chat, ChatReply))
        completion = queued(partial(self._answer, parse_completion, CompletionReply))
        app.router.add_get("/v1/models", self.models)
        app.router.add_get("/models", self.models)
        app.router.add_get("/v1/models/{name:.+}", self.model)
        app.router.add_post("/v1/chat/completions", chat)
        app.router.add_post("/chat/completions", chat)
        app.router.add_post("/v1/completions", completion)

    async def models(self, _: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._describe_model()]})

    async def model(self, _: web.Request) -> web.Response:
        return json_response(self._describe_model())

    async def _answer(
        self, parse: Callable[[Json, Tenant], Request], kind: type[OpenAIReply], http: web.Request
    ) -> web.StreamResponse:
        request, delivery, options = await self._read(http, parse, parse_stream_options)
        async with self._generate(http, request) as generation:
            return await kind(self._settings.model_name, generation).send(http, delivery, options)

    def _describe_model(self) -> Json:
        engine = self._client.model().engine
        return {
            "id": self._settings.model_name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "stoker",
            "max_model_len": engine.context_length,
            "meta": {"n_ctx": engine.context_length, "n_vocab": engine.vocab_size},  # llama.cpp's
        }

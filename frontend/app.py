"""The HTTP routes."""

import time
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec.structs import asdict

from .errors import ApiError
from .openai.chat import ChatReply, parse_chat
from .openai.completions import CompletionReply, parse_completion
from .openai.fields import parse_streaming
from .pipeline import Pipeline
from .wire import MAX_BODY_BYTES, json_response, read_fields


def create_app(pipeline: Pipeline, model_name: str) -> web.Application:
    routes = _Routes(pipeline, model_name)
    app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
    app.router.add_get("/health", routes.health)
    app.router.add_get("/v1/models", routes.models)
    app.router.add_get("/v1/models/{name:.+}", routes.model)
    app.router.add_post("/v1/chat/completions", routes.chat)
    app.router.add_post("/chat/completions", routes.chat)
    app.router.add_post("/v1/completions", routes.completion)
    return app


class _Routes:
    def __init__(self, pipeline: Pipeline, model_name: str) -> None:
        self._pipeline = pipeline
        self._model_name = model_name
        self._started_at = int(time.time())

    async def health(self, _: web.Request) -> web.Response:
        try:
            self._pipeline.model()
        except ApiError as error:
            if error.code != "loading":
                raise
            progress = asdict(self._pipeline.readiness.loading)
            return json_response({"status": "loading"} | progress | error.body(), error.status)
        return json_response({"status": "ok"})

    async def models(self, _: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._describe_model()]})

    async def model(self, _: web.Request) -> web.Response:
        return json_response(self._describe_model())

    async def chat(self, http: web.Request) -> web.StreamResponse:
        fields = await read_fields(http)
        request, streaming = parse_chat(fields), parse_streaming(fields)
        async with self._pipeline.generate(request) as generation:
            return await ChatReply(self._model_name, request, generation).send(http, streaming)

    async def completion(self, http: web.Request) -> web.StreamResponse:
        fields = await read_fields(http)
        request, streaming = parse_completion(fields), parse_streaming(fields)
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


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return json_response(error.body(), error.status)
    except web.HTTPClientError as error:
        message = f"{error.reason}: {request.method} {request.rel_url.raw_path!a}"
        response = json_response(ApiError(error.status, message).body(), error.status)
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
        return response

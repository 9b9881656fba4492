"""The HTTP application: every API's routes, behind what they all share."""

from collections.abc import Iterable
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec.structs import asdict

from .anthropic.errors import error_body as anthropic_error
from .anthropic.routes import ANTHROPIC_PATHS, AnthropicRoutes
from .errors import ApiError
from .llamacpp.errors import error_body as llamacpp_error
from .llamacpp.routes import NATIVE_PATHS, LlamaRoutes
from .openai.routes import OpenAIRoutes
from .pipeline import Pipeline
from .prompts import PromptRoutes
from .responses.routes import ResponsesRoutes
from .stats.routes import add_stats
from .streaming import PING_INTERVAL
from .tenants import require_keys
from .transfers import Transfers
from .wire import MAX_BODY_BYTES, json_response


def create_app(
    pipeline: Pipeline,
    transfers: Transfers,
    model_name: str,
    api_keys: Iterable[str],
    ping_interval: int,
    llama_routes: LlamaRoutes,
) -> web.Application:
    app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
    app[PING_INTERVAL] = ping_interval
    add_stats(app, pipeline, model_name)  # ahead of the keys, so that it sees their refusals
    require_keys(app, api_keys)
    for path in ("/health", "/v1/health"):
        app.router.add_get(path, partial(_health, pipeline))
    llama_routes.add_to(app.router)
    OpenAIRoutes(pipeline, model_name).add_to(app.router)
    ResponsesRoutes(pipeline, model_name).add_to(app.router)
    AnthropicRoutes(pipeline, model_name).add_to(app)
    PromptRoutes(pipeline, transfers).add_to(app.router)
    return app


async def _health(pipeline: Pipeline, _: web.Request) -> web.Response:
    try:
        pipeline.model()
    except ApiError as error:
        if error.code != "loading":
            raise
        progress = asdict(pipeline.readiness.loading)
        return json_response({"status": "loading"} | progress | error.body(), error.status)
    return json_response({"status": "ok"})


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        response = _error_response(request, error)
        if error.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response
    except web.HTTPClientError as error:
        message = f"{error.reason}: {request.method} {request.rel_url.raw_path!a}"
        response = _error_response(request, ApiError(error.status, message))
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
        return response


def _error_response(request: web.Request, error: ApiError) -> web.Response:
    if NATIVE_PATHS.fullmatch(request.path):
        return json_response(llamacpp_error(error), error.status)
    if ANTHROPIC_PATHS.fullmatch(request.path):
        return json_response(anthropic_error(error), error.status)
    return json_response(error.body(), error.status)

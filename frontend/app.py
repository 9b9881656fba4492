"""The HTTP application: every API's routes, behind what they all share."""

from functools import partial

from aiohttp import web
from msgspec.structs import asdict

from .anthropic.routes import AnthropicRoutes
from .bodies import limit_bodies
from .connections import tell_connection
from .errors import ApiError
from .failures import errors_as_json
from .llamacpp.routes import LlamaRoutes
from .openai.routes import OpenAIRoutes
from .origins import Origins
from .page.routes import add_page
from .pipeline import Pipeline
from .prompts import PromptRoutes
from .queueing import QUEUE, RequestQueue
from .responses.routes import ResponsesRoutes
from .settings import HttpSettings
from .stats.routes import add_stats
from .streaming import PING_INTERVAL
from .tenants import HEALTH_PATHS, require_keys
from .transfers import Transfers
from .wire import json_response


def create_app(
    pipeline: Pipeline,
    transfers: Transfers,
    model_name: str,
    settings: HttpSettings,
    origins: Origins,
    queue: RequestQueue,
    llama_routes: LlamaRoutes,
) -> web.Application:
    app = web.Application(middlewares=[errors_as_json])
    app[PING_INTERVAL], app[QUEUE] = settings.sse_ping_interval, queue
    add_stats(app, pipeline, model_name)  # first, so that it sees the others' refusals
    app.middlewares.append(tell_connection)
    origins.add_to(app)  # ahead of the keys, since a preflight carries none
    require_keys(app, settings.api_keys)
    app.middlewares.append(pipeline.gate.middleware)
    limit_bodies(app, settings.client_timeout)
    for path in HEALTH_PATHS:
        app.router.add_get(path, partial(_health, pipeline))
    llama_routes.add_to(app.router)
    OpenAIRoutes(pipeline, model_name).add_to(app.router)
    ResponsesRoutes(pipeline, model_name).add_to(app.router)
    AnthropicRoutes(pipeline, model_name).add_to(app)
    PromptRoutes(pipeline, transfers).add_to(app.router)
    add_page(app)
    return app


async def _health(pipeline: Pipeline, _: web.Request) -> web.Response:
    try:
        pipeline.check_health()
    except ApiError as error:
        if error.code != "loading":
            raise
        progress = asdict(pipeline.readiness.loading)
        return json_response({"status": "loading"} | progress | error.body(), error.status)
    return json_response({"status": "ok"})

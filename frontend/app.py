"""The HTTP application: every API's routes, behind what they all share."""

from functools import partial

from aiohttp import web
from msgspec.structs import asdict

from .api.anthropic.routes import AnthropicRoutes
from .api.common.queueing import QUEUE, RequestQueue
from .api.failures import errors_as_json
from .api.llamacpp.routes import LlamaRoutes
from .api.openai.routes import OpenAIRoutes
from .api.prompts.routes import PromptRoutes
from .api.responses.routes import ResponsesRoutes
from .client.client import EngineClient
from .errors import ApiError
from .http.bodies import limit_bodies
from .http.connections import tell_connection
from .http.origins import Origins
from .http.settings import HttpSettings
from .http.streaming import PING_INTERVAL
from .http.tenants import HEALTH_PATHS, require_keys
from .http.transfers import Transfers
from .http.wire import json_response
from .page.routes import add_page
from .stats.routes import add_stats


def create_app(
    client: EngineClient,
    transfers: Transfers,
    model_name: str,
    settings: HttpSettings,
    origins: Origins,
    queue: RequestQueue,
    llama_routes: LlamaRoutes,
) -> web.Application:
    app = web.Application(middlewares=[errors_as_json])
    app[PING_INTERVAL], app[QUEUE] = settings.sse_ping_interval, queue
    add_stats(app, client, model_name)  # first, so that it sees the others' refusals
    app.middlewares.append(tell_connection)
    origins.add_to(app)  # ahead of the keys, since a preflight carries none
    require_keys(app, settings.api_keys)
    app.middlewares.append(client.gate.middleware)
    limit_bodies(app, settings.client_timeout)
    for path in HEALTH_PATHS:
        app.router.add_get(path, partial(_health, client))
    llama_routes.add_to(app.router)
    OpenAIRoutes(client, model_name).add_to(app.router)
    ResponsesRoutes(client, model_name).add_to(app.router)
    AnthropicRoutes(client, model_name).add_to(app)
    PromptRoutes(client, transfers).add_to(app.router)
    add_page(app)
    return app


async def _health(client: EngineClient, _: web.Request) -> web.Response:
    try:
        client.check_health()
    except ApiError as error:
        if error.code != "loading":
            raise
        progress = asdict(client.readiness.loading)
        return json_response({"status": "loading"} | progress | error.body(), error.status)
    return json_response({"status": "ok"})

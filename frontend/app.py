"""The HTTP application: every API's routes, behind what they all share."""

from functools import partial

from aiohttp import web
from msgspec.structs import asdict

from .api.common.base import ApiSettings
from .api.failures import errors_as_json
from .api.registry import APIS
from .client.client import EngineClient
from .errors import ApiError
from .http.bodies import limit_bodies
from .http.connections import tell_connection
from .http.gate import Gate
from .http.origins import Origins
from .http.queueing import QUEUE, RequestQueue
from .http.settings import HttpSettings
from .http.streaming import PING_INTERVAL
from .http.tenants import HEALTH_PATHS, require_keys
from .http.wire import json_response
from .page.routes import add_page
from .stats.routes import add_stats


def create_app(
    client: EngineClient,
    gate: Gate,
    origins: Origins,
    settings: HttpSettings,
    api_settings: ApiSettings,
) -> web.Application:
    apis = [kind(client, api_settings) for kind in APIS]
    max_running = api_settings.max_running_requests * client.num_replicas
    app = web.Application(middlewares=[errors_as_json])
    app[PING_INTERVAL] = settings.sse_ping_interval
    app[QUEUE] = RequestQueue(client, max_running, settings.max_queued_requests)
    # First, so that it sees the others' refusals.
    add_stats(app, client, api_settings.model_name, lambda r: any(a.is_poll(r) for a in apis))
    app.middlewares.append(tell_connection)
    origins.add_to(app)  # ahead of the keys, since a preflight carries none
    require_keys(app, settings.api_keys)
    app.middlewares.append(gate.middleware)
    limit_bodies(app, settings.client_timeout)
    for path in HEALTH_PATHS:
        app.router.add_get(path, partial(_health, client, gate))
    for api in apis:
        api.add_to(app)
    add_page(app)
    return app


async def _health(client: EngineClient, gate: Gate, _: web.Request) -> web.Response:
    try:
        client.model()
        gate.check()
        client.check_workers()
    except ApiError as error:
        if error.code != "loading":
            raise
        progress = asdict(client.readiness.loading)
        return json_response({"status": "loading"} | progress | error.body(), error.status)
    return json_response({"status": "ok"})

"""Serves the HTTP application on the port that was opened for it."""

import asyncio
import contextlib
import ipaddress
import logging
import resource
import socket
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from aiohttp import web

from ..frontend.api.common.base import ApiSettings
from ..frontend.app import create_app
from ..frontend.client.client import EngineClient
from ..frontend.http.connections import Connection, Connections
from ..frontend.http.gate import Gate
from ..frontend.http.listener import Listener
from ..frontend.http.origins import Origins
from ..frontend.limits import MAX_CONNECTIONS
from .settings import ServerSettings

SECONDS_TO_FLUSH = 1.0  # for open requests to be told that the server is going
SHARE_OF_FILES = 0.75  # the rest are for the workers' sockets, KV files, /health and refusals

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def serve_http(
    port: socket.socket,
    settings: ServerSettings,
    client: EngineClient,
    gate: Gate,
    directory: Path,
) -> AsyncIterator[str]:
    """Gives the server's URL."""
    http = settings.http
    host, number = port.getsockname()[:2]
    is_loopback = ipaddress.ip_address(host).is_loopback
    origins = Origins(http.cors_origins, bool(http.api_keys), is_loopback)
    api_settings = ApiSettings(
        model_name=settings.served_model_name,
        max_running_requests=settings.engine.max_running_requests,
        # The cache folder is on a disk, whereas the temporary one may be held in memory.
        transfer_folder=Path(settings.engine.cache_dir or directory) / "transfers",
        num_slots=settings.num_slots,
        lists_slots=settings.lists_slots,
        slot_folder=settings.slot_folder,
    )
    app = create_app(client, gate, origins, http, api_settings)
    url = f"http://[{host}]:{number}" if ":" in host else f"http://{host}:{number}"
    async with listen(app, port, Connections(http.client_timeout, _max_connections())):
        log.info("listening on %s", url)
        if not (http.api_keys or is_loopback):
            log.warning(
                "WARNING: there is no --api-key, so whoever can reach %s can use the model, and "
                "can list, export and delete the pinned prompts",
                url,
            )
        yield url


@contextlib.asynccontextmanager
async def listen(
    app: web.Application, port: socket.socket, connections: Connections
) -> AsyncIterator[None]:
    # With cancellation, a client's leaving stops its work.
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=SECONDS_TO_FLUSH)
    await runner.setup()
    assert runner.server is not None
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        stack.callback(asyncio.create_task(connections.watch()).cancel)
        make = partial(Connection, runner.server, connections)
        stack.callback(Listener(port, connections, make).close)
        yield


def _max_connections() -> int:
    max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if max_files == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return min(MAX_CONNECTIONS, int(max_files * SHARE_OF_FILES))

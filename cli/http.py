"""Serves the HTTP application on the port that was opened for it."""

import contextlib
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator

from aiohttp import web

from ..frontend.app import create_app
from ..frontend.llamacpp.routes import LlamaRoutes
from ..frontend.llamacpp.slot_files import SlotFiles
from ..frontend.pipeline import Pipeline
from ..frontend.transfers import Transfers
from ..frontend.wire import server_log
from .settings import ServerSettings

BACKLOG = 4096
SECONDS_TO_FLUSH = 1.0  # for open requests to be told that the server is going

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def serve_http(
    port: socket.socket,
    settings: ServerSettings,
    pipeline: Pipeline,
    transfers: Transfers,
    slot_files: SlotFiles | None,
) -> AsyncIterator[str]:
    """Gives the server's URL."""
    name, http = settings.served_model_name, settings.http
    llama_routes = LlamaRoutes(pipeline, name, slot_files, settings.lists_slots)
    runner = web.AppRunner(
        create_app(pipeline, transfers, name, http.api_keys, http.sse_ping_interval, llama_routes),
        handler_cancellation=True,  # so that a client's leaving stops its work
        shutdown_timeout=SECONDS_TO_FLUSH,
        access_log=None,
        logger=server_log(),
    )
    await runner.setup()
    try:
        site = web.SockSite(runner, port, backlog=BACKLOG)
        await site.start()
        log.info("listening on %s", site.name)
        if not (http.api_keys or ipaddress.ip_address(port.getsockname()[0]).is_loopback):
            log.warning(
                "WARNING: there is no --api-key, so whoever can reach %s can use the model, and "
                "can list, export and delete the pinned prompts",
                site.name,
            )
        yield site.name
    finally:
        await runner.cleanup()

"""The routes that report on the server."""

import secrets
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from ..pipeline import Pipeline
from .record import RECORD, Record


def add_stats(app: web.Application, pipeline: Pipeline, model_name: str) -> None:
    """Every request gets a record. Middlewares that are added later may refuse it."""

    @web.middleware
    async def record(request: web.Request, handler: Handler) -> web.StreamResponse:
        request[RECORD] = Record(secrets.token_hex(12), time.monotonic())
        return await handler(request)

    app.middlewares.append(record)

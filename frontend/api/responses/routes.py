"""The routes of the Responses API."""

from typing import NoReturn

from aiohttp import web

from ...client.client import EngineClient
from ...errors import ApiError
from ...http.streaming import parse_delivery
from ...http.tenants import tenant_of
from ...http.wire import read_fields, translate
from ...stats.record import record_of
from ..common.queueing import queued
from .create import parse_response
from .history import STATELESS
from .reply import ResponseReply


class ResponsesRoutes:
    def __init__(self, client: EngineClient, model_name: str) -> None:
        self._client = client
        self._model_name = model_name

    def add_to(self, router: web.UrlDispatcher) -> None:
        router.add_post("/v1/responses", queued(self.create))
        router.add_route("*", "/v1/responses/{id:resp_.*}", _stored)

    async def create(self, http: web.Request) -> web.StreamResponse:
        fields = await read_fields(http)
        request = await translate(http, parse_response, fields, tenant_of(http))
        delivery = parse_delivery(fields)
        try:
            async with self._client.generate(request, record_of(http)) as generation:
                reply = ResponseReply(self._model_name, generation, fields)
                return await reply.send(http, delivery)
        except ApiError as error:
            if error.param == "messages":  # the client's name for any chat
                error.param, error.args = "input", (str(error).replace("'messages'", "'input'", 1),)
            raise


async def _stored(_: web.Request) -> NoReturn:
    raise ApiError(404, f"There is no such response: {STATELESS}.")

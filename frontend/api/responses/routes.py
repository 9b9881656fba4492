"""The routes of the Responses API."""

from typing import NoReturn

from aiohttp import web

from ...errors import ApiError
from ...http.queueing import queued
from ..common.base import Api
from .history import STATELESS
from .reply import ResponseReply, parse_reply_options
from .request import parse_response


class ResponsesApi(Api):
    def add_to(self, app: web.Application) -> None:
        app.router.add_post("/v1/responses", queued(self.create))
        app.router.add_route("*", "/v1/responses/{id:resp_.*}", _stored)

    async def create(self, http: web.Request) -> web.StreamResponse:
        request, delivery, options = await self._read(http, parse_response, parse_reply_options)
        try:
            async with self._generate(http, request) as generation:
                reply = ResponseReply(self._settings.model_name, generation, options)
                return await reply.send(http, delivery)
        except ApiError as error:
            if error.param == "messages":  # the engine client's name for any chat
                error.param, error.args = "input", (str(error).replace("'messages'", "'input'", 1),)
            raise


async def _stored(_: web.Request) -> NoReturn:
    raise ApiError(404, f"There is no such response: {STATELESS}.")

"""Answers whatever a handler raises with an error in the shape of the route's API."""

from aiohttp import web
from aiohttp.typedefs import Handler

from ..errors import ApiError
from ..http.wire import json_response
from .registry import APIS


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return _respond(request, error)
    except web.HTTPClientError as error:
        message = f"{error.reason}: {request.method} {request.rel_url.raw_path!a}"
        response = _respond(request, ApiError(error.status, message))
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
        return response
    except Exception as error:
        if request.transport is None or request.writer.output_size:
            raise  # too late for a status: aiohttp logs it and cuts the reply short
        return _respond(request, ApiError.unexpected(error))


def _respond(request: web.Request, error: ApiError) -> web.Response:
    owners = (api for api in APIS if api.error_paths and api.error_paths.fullmatch(request.path))
    body = next((api.error_body(error) for api in owners), error.body())
    response = json_response(body, error.status)
    response.headers.update(error.headers)
    return response

"""Answers whatever a handler raises with an error in the shape of the route's API."""

from aiohttp import web
from aiohttp.typedefs import Handler

from ..errors import ApiError
from ..http.wire import json_response
from .anthropic.errors import error_body as anthropic_error
from .anthropic.routes import ANTHROPIC_PATHS
from .llamacpp.errors import error_body as llamacpp_error
from .llamacpp.routes import NATIVE_PATHS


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
    if NATIVE_PATHS.fullmatch(request.path):
        body = llamacpp_error(error)
    elif ANTHROPIC_PATHS.fullmatch(request.path):
        body = anthropic_error(error)
    else:
        body = error.body()
    response = json_response(body, error.status)
    response.headers.update(error.headers)
    return response

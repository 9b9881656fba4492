"""Makes each request a `Holder`, which can be evicted wherever its handler is waiting."""

import asyncio
import contextlib
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler

from ..client.budget import Account, MemoryBudget
from ..errors import ApiError
from ..rooms import Holder
from .tenants import is_open, tenant_of

LARGE_REPLY_BYTES = 2**16  # more than a socket may take at once

ACCOUNT = web.RequestKey("account", Account)


def hold_requests(app: web.Application, budget: MemoryBudget) -> None:
    """Gives an `ACCOUNT` to each request that needs a key. Add it after `require_keys`."""
    app.middlewares.append(_Holding(budget).middleware)


def take_eviction(request: web.Request) -> ApiError | None:
    """For a handler that was cancelled. If only an eviction did that, it may go on to answer."""
    error, task = request[ACCOUNT].holder.error, asyncio.current_task()
    if error and task and task.cancelling() == 1:
        task.uncancel()
        return error.copy()
    return None


@dataclass
class _Holding:
    budget: MemoryBudget

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if is_open(request):
            return await handler(request)
        task = asyncio.current_task()
        assert task is not None
        holder = Holder(tenant_of(request).id, task.cancel)
        request[ACCOUNT] = Account(self.budget, holder)
        try:
            response = await handler(request)
            await _send_if_large(request, response)
            return response
        except asyncio.CancelledError:
            if holder.error is None or request.transport is None:
                raise
            if request.writer.output_size:  # too late for a status
                request.transport.abort()
                raise
            if take_eviction(request) is None:
                raise
            raise holder.error.copy() from None
        finally:
            holder.leave()


async def _send_if_large(request: web.Request, response: web.StreamResponse) -> None:
    """So that it counts for as long as its client takes to read it."""
    body = response.body if isinstance(response, web.Response) else None
    if isinstance(body, bytes) and len(body) > LARGE_REPLY_BYTES and not response.prepared:
        request[ACCOUNT].adjust(len(body))
        await asyncio.sleep(0)  # in which it is cancelled, if that has evicted it
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            await response.write_eof()

"""A small HTTP site with the server's guards, around a handler that stands for the real ones."""

import asyncio
import contextlib
import socket

import uvloop
from aiohttp import ClientSession, web

from stoker.frontend.app import errors_as_json
from stoker.frontend.client.budget import MemoryBudget
from stoker.frontend.http import bodies
from stoker.frontend.http.connections import (
    Connections,
    share_connections,
    track_requests,
)
from stoker.frontend.http.holding import hold_requests
from stoker.frontend.http.keyring import Grant, Keyring, key_digest
from stoker.frontend.http.listener import listen
from stoker.frontend.http.record import RECORD, RequestRecord
from stoker.frontend.http.tenants import require_keys
from stoker.frontend.http.wire import json_response, read_fields

TIMEOUT = 0.2
MUCH = 2**24  # more than the kernel holds for a socket


class Site:
    """`ends` hears how each handler ended."""

    def __init__(self, handler, timeout=TIMEOUT, max_open=999, origins=None, keys="", budget=2**31):
        async def handle(http):
            http[RECORD] = RequestRecord("", 0)
            try:
                response = await handler(http)
            except BaseException as error:
                self.ends.put_nowait(type(error))
                raise
            self.ends.put_nowait(None)
            return response

        self.app = web.Application(middlewares=[errors_as_json])
        track_requests(self.app)
        if origins:
            origins.add_to(self.app)
        require_keys(self.app, Keyring({key_digest(key): Grant(key) for key in keys}), True)
        self.budget = MemoryBudget(budget)
        hold_requests(self.app, self.budget)
        share_connections(self.app)
        bodies.limit_bodies(self.app, timeout)
        self.app.router.add_route("*", "/{path:.*}", handle)
        self.connections, self.ends = Connections(timeout, max_open), asyncio.Queue()

    def run(self, client):
        async def main():
            port = socket.create_server(("127.0.0.1", 0))
            self.address, self._stack = port.getsockname(), contextlib.AsyncExitStack()
            self.http = ClientSession("http://{}:{}".format(*self.address))
            async with listen(self.app, port, self.connections), self._stack, self.http:
                await asyncio.wait_for(client(self), 60)

        uvloop.run(main())

    async def connect(self, data):
        reader, writer = await asyncio.open_connection(*self.address)
        self._stack.callback(lambda: writer.transport.abort())  # a writer that is let go closes
        writer.write(data)
        return reader, writer

    async def is_left_with(self, count):
        while len(self.connections.open) != count:
            await asyncio.sleep(0.01)


def head(method="GET", length=0, key="a"):
    headers = f"Host: a\r\nx-api-key: {key}\r\nContent-Length: {length}"
    return f"{method} /x HTTP/1.1\r\n{headers}\r\n\r\n".encode()


async def echo(http):
    return json_response(await read_fields(http) if http.method == "POST" else {})

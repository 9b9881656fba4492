"""Work that comes in a crowd is spread over the turns of the event loop."""

import asyncio
import socket
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from aiohttp import web

from stoker.frontend.http.bodies import MAX_UNPACED_BYTES, limit_bodies, read_body
from stoker.frontend.http.connections import Connections, track_requests
from stoker.frontend.http.holding import ACCOUNT
from stoker.frontend.http.keyring import Grant, Keyring, key_digest
from stoker.frontend.http.listener import listen
from stoker.frontend.http.pacing import STARTS_PER_TURN

CROWD = 12


def most_in_a_turn(length, act):
    """Has a crowd wait amid bodies of `length`, then all `act` at once. Counts their ends."""
    begun, ends, turn = [], [], 0

    async def handle(request):
        request[ACCOUNT] = SimpleNamespace(take=lambda _: None)
        begun.append(request)
        try:
            await read_body(request)
        finally:
            ends.append(turn)
        return web.Response()

    async def turn_until_all(happened):
        nonlocal turn
        while len(happened) < CROWD:
            turn += 1
            await asyncio.sleep(0)

    async def main(stack):
        app = web.Application()
        track_requests(app)
        limit_bodies(app, 60)
        app.router.add_post("/", handle)
        port = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        async with listen(app, port, Connections(60)):
            address = port.getsockname()
            clients = [stack.enter_context(socket.create_connection(address)) for _ in range(CROWD)]
            for client in clients:
                client.sendall(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % length)
            await turn_until_all(begun)
            for client in clients:
                act(client)
            await turn_until_all(ends)

    with ExitStack() as stack:
        asyncio.run(main(stack))
    return max(Counter(ends).values())


def test_large_bodies_are_read_one_at_a_time_and_small_ones_at_once():
    large = MAX_UNPACED_BYTES + 1
    assert most_in_a_turn(large, lambda client: client.sendall(bytes(large))) == 1
    assert most_in_a_turn(9, lambda client: client.sendall(bytes(9))) > STARTS_PER_TURN


def test_requests_whose_clients_leave_together_end_a_few_at_a_time():
    assert most_in_a_turn(9, socket.socket.close) <= STARTS_PER_TURN


@pytest.mark.parametrize("header", [b"Authorization: Bearer ", b"x-api-key: "])
def test_a_request_does_not_wait_behind_another_tenants_burst(header):
    order, senders = [], [b"a"] * 100 + [b"b"]
    keyring = Keyring({key_digest(key): Grant(key) for key in "ab"})

    async def handle(request):
        order.append(request.path)
        return web.Response()

    async def main(stack):
        app = web.Application()
        track_requests(app)
        app.router.add_get("/{sender}", handle)
        port = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        async with listen(app, port, Connections(60, keyring=keyring)):
            for key in senders:
                client = stack.enter_context(socket.create_connection(port.getsockname()))
                client.sendall(b"GET /%s HTTP/1.1\r\nHost: x\r\n%s%s\r\n\r\n" % (key, header, key))
            while len(order) < len(senders):
                await asyncio.sleep(0)

    with ExitStack() as stack:
        asyncio.run(main(stack))
    assert order.index("/b") < 20

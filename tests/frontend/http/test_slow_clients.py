"""Clients that send or read slowly are dropped, unless they make steady progress."""

import asyncio
import socket

import pytest
from aiohttp import web

from stoker.frontend.http import transfers
from stoker.frontend.http.connections import (
    CHECKS_PER_TIMEOUT,
)
from stoker.frontend.http.streaming import Delivery, event_stream
from stoker.frontend.http.tenants import Tenant
from stoker.frontend.http.transfers import Transfers, receive_file, send_file
from stoker.frontend.limits import MIN_BYTES_A_TIMEOUT
from tests.support.guarded_site import MUCH, TIMEOUT, Site, echo, head


async def drip(reader, writer):
    """Sends a byte at a time, for as long as it takes to get an answer."""
    answer = asyncio.ensure_future(reader.readline())
    while not answer.done():
        writer.write(b"a")
        await asyncio.wait([answer], timeout=TIMEOUT / 3)
    return answer.result()


@pytest.mark.parametrize("is_reused", [False, True])
def test_headers_that_trickle_in_get_a_408(is_reused):
    async def client(site):
        reader, writer = await site.connect(head() if is_reused else b"")
        if is_reused:
            await reader.readuntil(b"{}")
            await asyncio.sleep(1.5 * TIMEOUT)  # to be idle is no fault
        writer.write(b"GET / HTTP/1.1\r\nX: ")
        assert b" 408 " in await drip(reader, writer)
        await site.is_left_with(0)

    Site(echo).run(client)


def test_a_connection_that_says_nothing_is_closed():
    async def client(site):
        reader, _ = await site.connect(b"")
        assert await reader.read() == b""

    Site(echo).run(client)


@pytest.mark.parametrize("is_file", [False, True])
def test_a_body_that_trickles_in_gets_a_408(tmp_path, is_file):
    async def upload(http):
        async with Transfers(tmp_path).file(Tenant()) as path:
            await receive_file(http, path, MUCH)

    async def client(site):
        reader, writer = await site.connect(head("POST", MUCH) + b" " * 2 * MIN_BYTES_A_TIMEOUT)
        assert b" 408 " in await drip(reader, writer)
        assert b"Connection: close" in await reader.readuntil(b"\r\n\r\n")

    Site(upload if is_file else echo).run(client)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_steady_sender_and_a_slow_handler_may_take_longer_than_the_timeout():
    async def slow(http):
        response = await echo(http)
        await asyncio.sleep(3)
        return response

    async def client(site):
        reader, writer = await site.connect(head("POST", 2 + 8 * MIN_BYTES_A_TIMEOUT) + b"{}")
        for _ in range(8):
            writer.write(b" " * MIN_BYTES_A_TIMEOUT)
            await asyncio.sleep(0.5)
        assert b" 200 " in await reader.readline()

    Site(slow, timeout=2).run(client)


@pytest.mark.parametrize("kind", ["stream", "buffered", "file"])
def test_a_client_that_stops_reading_is_dropped(tmp_path, kind):
    async def flood(http):
        if kind == "buffered":
            return web.Response(body=bytes(MUCH))
        if kind == "file":
            async with Transfers(tmp_path).file(Tenant()) as path:
                path.write_bytes(bytes(MUCH))
                return await send_file(http, path)
        async with event_stream(http, Delivery(sse_ping_interval=0), bytes) as stream:
            while True:
                await stream.write(bytes(2**16))
                assert http.transport.get_write_buffer_size() < 2**18

    async def client(site):
        reader, _ = await site.connect(head())
        assert await site.ends.get() is (None if kind == "buffered" else asyncio.CancelledError)
        await site.is_left_with(0)
        with pytest.raises(ConnectionResetError):
            await reader.read()

    Site(flood).run(client)
    assert not list(tmp_path.iterdir())


def test_a_steady_reader_may_take_longer_than_the_timeout():
    async def flood(_):
        return web.Response(body=bytes(2 * MUCH))

    async def client(site):
        reader, _ = await site.connect(head())
        for _ in range(8):
            await reader.readexactly(MUCH // 4)
            await asyncio.sleep(TIMEOUT / 3)

    Site(flood, timeout=1.5 * TIMEOUT).run(client)


def test_a_reader_is_kept_that_frees_too_little_for_the_kernel_to_ask_for_more():
    async def flood(_):
        return web.Response(body=bytes(MUCH))

    async def client(site):
        loop = asyncio.get_running_loop()
        with socket.socket() as wire:
            wire.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**12)
            wire.connect(site.address)
            wire.sendall(head())
            wire.setblocking(False)
            await site.ends.get()
            (connection,) = site.connections.open
            for _ in range(3 * CHECKS_PER_TIMEOUT):
                for _ in range(4):
                    assert await loop.sock_recv(wire, 2**12)
                connection.check_progress()
            assert not connection.transport.is_closing()

    Site(flood, timeout=60).run(client)


def test_hanging_up_after_a_files_last_byte_is_not_leaving(tmp_path, monkeypatch):
    async def late_thread(function, *arguments):
        await asyncio.sleep(0.02)
        return function(*arguments)

    async def download(http):
        async with Transfers(tmp_path).file(Tenant(), to_send=True) as path:
            path.write_bytes(b"the end")
            return await send_file(http, path)

    async def client(site):
        reader, writer = await site.connect(head())
        await reader.readuntil(b"the end")
        writer.transport.abort()
        assert await site.ends.get() is None

    monkeypatch.setattr(transfers, "on_disk", late_thread)
    Site(download, timeout=60).run(client)


@pytest.mark.parametrize(
    "header",
    ["Expect: 100-continue", "Connection: Upgrade\r\nUpgrade: h2c"],  # curl's, and Java's
)
def test_a_body_may_follow_its_headers_again_and_again_on_one_connection(header):
    async def client(site):
        reader, writer = await site.connect(b"")
        for _ in range(2):
            writer.write(head("POST", 7).replace(b"Host", f"{header}\r\nHost".encode()))
            if "Expect" in header:
                assert b" 100 " in await reader.readuntil(b"\r\n\r\n")
            await asyncio.sleep(0.01)
            writer.write(b'{"a":1}')
            assert b" 200 " in await reader.readuntil(b'{"a":1}')

    Site(echo, timeout=60).run(client)

"""The guards of a connection, around handlers that stand for the real ones."""

import asyncio
import contextlib
import json
import socket
from functools import partial

import pytest
import uvloop
from aiohttp import ClientSession, web

from stoker.frontend.app import errors_as_json
from stoker.frontend.client.budget import MemoryBudget
from stoker.frontend.http import bodies, transfers
from stoker.frontend.http.connections import (
    CHECKS_PER_TIMEOUT,
    Connections,
    share_connections,
    track_requests,
)
from stoker.frontend.http.holding import ACCOUNT, hold_requests
from stoker.frontend.http.keyring import Grant, Keyring, key_digest
from stoker.frontend.http.listener import listen
from stoker.frontend.http.origins import Origins
from stoker.frontend.http.pieces import WRITE_BYTES, send_json
from stoker.frontend.http.record import RECORD, RequestRecord
from stoker.frontend.http.streaming import Delivery, event_stream, frame, frame_pieces
from stoker.frontend.http.tenants import Tenant, require_keys
from stoker.frontend.http.transfers import Transfers, receive_file, send_file
from stoker.frontend.http.wire import json_response, read_fields
from stoker.frontend.limits import MIN_BYTES_A_TIMEOUT, SMALL_REQUEST_BYTES
from tests.support.apis import REQUESTS, error_type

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


def test_one_connection_too_many_is_told_to_come_back_but_may_ask_for_health():
    async def client(site):
        _, first = await site.connect(b"")
        await site.is_left_with(1)
        async with site.http.get("/") as response:
            assert (response.status, response.headers["Retry-After"]) == (503, "1")
            assert (await response.json())["error"]["code"] == "too_many_connections"
        assert (await site.http.get("/health")).status == 200
        first.close()
        await site.is_left_with(0)
        assert (await site.http.get("/")).status == 200

    Site(echo, timeout=60, max_open=1).run(client)


def test_the_connection_that_is_idle_longest_gives_way_to_a_new_one():
    async def client(site):
        pairs = []
        for _ in range(3):
            pairs.append(await site.connect(head()))
            assert b" 200 " in await pairs[-1][0].readuntil(b"{}")
        # Otherwise it is kept for longer than any usual proxy would reuse it.
        assert min(each.aiohttp.keepalive_timeout for each in site.connections.open) > 600
        (first, _), (second, writer), _ = pairs
        assert await first.read() == b""
        writer.write(head())
        assert b" 200 " in await second.readuntil(b"{}")

    Site(echo, timeout=60, max_open=2).run(client)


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


def test_large_bodies_share_a_budget_that_small_ones_do_not_need():
    large = b"{}".ljust(SMALL_REQUEST_BYTES)

    async def hold(http):
        response = await echo(http)
        if http.path == "/x":
            await response.prepare(http)
            await response.write_eof()
            await asyncio.Event().wait()
        return response

    async def client(site):
        reader, holder = await site.connect(head("POST", len(large)) + large)
        await reader.readline()
        assert (await site.http.post("/a", data=large)).status == 429
        assert (await site.http.post("/a", data=b"{}")).status == 200
        holder.close()
        while await site.ends.get() is not asyncio.CancelledError:
            pass
        assert (await site.http.post("/a", data=large)).status == 200

    Site(hold, timeout=60, budget=4 * SMALL_REQUEST_BYTES).run(client)


def test_a_tenant_whose_uploads_fill_the_budget_gives_way():
    size = SMALL_REQUEST_BYTES

    async def client(site):
        readers = []
        for count in (1, 2, 3, 4):
            readers.append((await site.connect(head("POST", 2 * size) + b" " * size))[0])
            while site.budget.room.shares.total < count * 3 * size:
                await asyncio.sleep(0.01)
        for key, status in ("a", 429), ("b", 200):
            response = await site.http.post(
                "/x", data=b"{}".ljust(size), headers={"x-api-key": key}
            )
            assert response.status == status
        assert b" 429 " in await readers[-1].readline()
        assert site.budget.room.shares.total == 9 * size

    Site(echo, timeout=60, keys="ab", budget=16 * size).run(client)


def test_a_tenant_that_has_every_connection_gives_way():
    async def client(site):
        readers = []
        for count in (1, 2, 3):
            readers.append((await site.connect(head("POST", 9) + b"{"))[0])
            while len(site.budget.room.holders("a")) < count:
                await asyncio.sleep(0.01)
        for key, status in ("a", 503), ("b", 200):
            assert (await site.http.get("/x", headers={"x-api-key": key})).status == status
        refusal = await readers[-1].readuntil(b"\r\n\r\n")
        assert b" 503 " in refusal
        assert b"Connection: close" in refusal
        assert len(site.budget.room.holders("a")) == 2

    Site(echo, timeout=60, keys="ab", max_open=3).run(client)


@pytest.mark.parametrize("kind", ["whole", "pieces", "stream"])
def test_a_reply_that_is_not_read_is_held_to_account_until_it_is_evicted(kind):
    rendered = []

    def render(number):
        rendered.append(number)
        return "x" * WRITE_BYTES

    async def answer(http):
        if http.path == "/small":
            http[ACCOUNT].take(MUCH)
            return json_response({})
        if kind == "whole":
            return json_response("x" * 2 * MUCH)
        http[ACCOUNT].take(2 * MUCH)
        items = map(render, range(10**6))
        if kind == "pieces":
            return await send_json(http, items)
        async with event_stream(http, Delivery(sse_ping_interval=0), frame) as stream:
            await stream.write_pieces(frame_pieces(items))
        return stream.response

    async def client(site):
        reader, _ = await site.connect(head())
        assert b" 200 " in await reader.readline()
        assert site.budget.room.shares["a"] >= 2 * MUCH
        assert (await site.http.get("/small", headers={"x-api-key": "b"})).status == 200
        with contextlib.suppress(ConnectionError):
            assert len(await reader.read()) < MUCH
        assert len(rendered) * WRITE_BYTES < MUCH
        assert not site.budget.room.shares.total

    Site(answer, timeout=60, keys="ab", budget=3 * MUCH).run(client)


def test_a_fault_of_ours_is_an_error_of_the_api_and_stays_in_the_log(caplog):
    async def broken(http):
        if http.path != "/stream":
            raise TimeoutError("a secret")
        async with event_stream(
            http, Delivery(sse_ping_interval=0), lambda e: frame(e.body())
        ) as s:
            raise KeyError("a secret")
        return s.response

    async def client(site):
        for path in REQUESTS:
            async with site.http.post(path) as response:
                assert (response.status, "secret" in await response.text()) == (500, False)
                assert error_type(path, 500, await response.json()) in ("server_error", "api_error")
        last = (await (await site.http.get("/stream")).text()).removeprefix("data: ")
        assert "unexpected KeyError" in json.loads(last)["error"]["message"]

    Site(broken, timeout=60).run(client)
    assert [record.exc_info[1].args for record in caplog.records] == [("a secret",)] * 6


@pytest.mark.parametrize(
    ("allowed", "is_loopback", "host", "origin", "status", "may_read"),
    [
        ("https://a.example", True, "localhost", "https://a.example", 200, "https://a.example"),
        ("https://a.example", True, "a.example", "https://a.example", 200, "https://a.example"),
        ("https://a.example", True, "localhost", "https://b.example", 403, None),
        ("https://a.example", False, "b.example", "https://b.example", 200, None),
        ("https://a.example", False, "b.example", "https://c.example", 403, None),
        ("*", True, "b.example", "https://c.example", 200, "*"),
    ],
)
def test_origins_can_be_allowed_without_keys(allowed, is_loopback, host, origin, status, may_read):
    async def client(site):
        response = await site.http.get("/a", headers={"Host": host, "Origin": origin})
        assert response.status == status
        assert response.headers.get("Access-Control-Allow-Origin") == may_read

    Site(echo, timeout=60, origins=Origins([allowed], False, is_loopback)).run(client)


@pytest.mark.parametrize("num_open", [0, 119, 120])
def test_health_overtakes_a_burst_of_which_all_is_served(num_open):
    """Whether its own connection, and those of the burst, are new or open already."""
    order = []

    async def note(http):
        order.append(http.path)
        return web.Response()

    async def client(site):
        with contextlib.ExitStack() as stack:
            connect = partial(socket.create_connection, site.address)
            opened = [stack.enter_context(connect()) for _ in range(num_open)]
            await site.is_left_with(num_open)
            for path in [b"/"] * 119 + [b"/health"]:
                each = opened.pop() if opened else stack.enter_context(connect())
                each.sendall(head().replace(b"/x", path, 1))
            for _ in range(120):
                await site.ends.get()

    Site(note, timeout=60).run(client)
    assert order.index("/health") < 60


def test_connections_beyond_the_spare_ones_wait_and_are_then_answered():
    async def client(site):
        closing = head().replace(b"Host", b"Connection: close\r\nHost")
        pairs = await asyncio.gather(*(site.connect(closing) for _ in range(30)))
        assert {(await reader.readline())[9:12] for reader, _ in pairs} == {b"200", b"503"}

    Site(echo, timeout=60, max_open=8).run(client)


@pytest.mark.parametrize("key", ["sk-s3\n", "sk-s3\x01", "sk-s3" * 2000], ids=["LF", "^A", "long"])
def test_the_refusal_of_a_malformed_header_does_not_repeat_its_key(key):
    async def client(site):
        reader, _ = await site.connect(head(key=key))
        reply = await reader.read()
        assert b" 400 " in reply
        assert b"sk-s3" not in reply

    Site(echo).run(client)

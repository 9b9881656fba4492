"""Bodies and replies are held to account, and a tenant over its share gives way."""

import asyncio
import contextlib

import pytest

from stoker.frontend.http.holding import ACCOUNT
from stoker.frontend.http.pieces import WRITE_BYTES, send_json
from stoker.frontend.http.streaming import Delivery, event_stream, frame, frame_pieces
from stoker.frontend.http.wire import json_response
from stoker.frontend.limits import SMALL_REQUEST_BYTES
from tests.support.guarded_site import MUCH, Site, echo, head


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

"""Uploads that go wrong leave no file behind."""

import asyncio
import gzip
from pathlib import Path

import pytest
from aiohttp import test_utils, web

from stoker.frontend.errors import ApiError
from stoker.frontend.http.bodies import limit_bodies
from stoker.frontend.http.tenants import Tenant
from stoker.frontend.http.transfers import Transfers, receive_file

LIMIT = 100_000


def upload(folder, target=None, **request):
    async def handle(http):
        try:
            async with Transfers(folder).file(Tenant()) as path:
                await receive_file(http, target or path, LIMIT)
                return web.Response(text=str(path.stat().st_size))
        except ApiError as error:
            return web.Response(status=error.status, text=str(error))

    async def main():
        app = web.Application()
        limit_bodies(app, 60)
        app.router.add_put("/", handle)
        async with test_utils.TestClient(test_utils.TestServer(app)) as client:
            response = await client.put("/", **request)
            return response.status, await response.text()

    outcome = asyncio.run(main())
    assert list(folder.iterdir()) == []
    return outcome


def test_the_limit_holds_however_the_file_is_sent(tmp_path):
    too_much, zipped = bytes(LIMIT + 1), {"Content-Encoding": "gzip"}
    assert upload(tmp_path, data=bytes(LIMIT)) == (200, str(LIMIT))
    assert upload(tmp_path, data=too_much)[0] == 413
    assert upload(tmp_path, data=too_much, chunked=True)[0] == 413
    assert upload(tmp_path, data=gzip.compress(too_much), headers=zipped)[0] == 413


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")
def test_a_full_disk_is_the_reason_given(tmp_path):
    status, message = upload(tmp_path, Path("/dev/full"), data=bytes(LIMIT))
    assert status == 507
    assert "No space left" in message


def test_only_our_own_leftovers_are_cleared(tmp_path):
    for name in ("stoker-0a.part", "notes.part"):
        (tmp_path / name).touch()
    Transfers(tmp_path).clear()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.part"]

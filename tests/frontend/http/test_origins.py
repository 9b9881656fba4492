"""Which sites may call a server that has no keys."""

import pytest

from stoker.frontend.http.origins import Origins
from tests.support.guarded_site import Site, echo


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

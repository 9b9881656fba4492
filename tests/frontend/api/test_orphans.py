"""A tenant loses its key while the server runs, and the operator sees to its pins."""

import signal

import pytest

from tests.support.scripted import ScriptedServer
from tests.support.server import wait_until

BOB = 'operator_keys = ["sk-operator-1"]\n[tenants.bob]\nkeys = ["sk-bob-12345"]\n'
ALICE = '[tenants.alice]\nkeys = ["sk-alice-12345"]\n'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (tenants := folder / "tenants.toml").write_text(BOB + ALICE)
    with ScriptedServer(folder, "--tenants-file", tenants) as server:
        alice = server.wait_ready().sending({"x-api-key": "sk-alice-12345"})
        for salt in ("moved", "deleted", "clashing"):
            for name in ("first", "second"):
                body = {"prompt": [300] * 40, "cache_salt": salt, "ttl": 1000}
                alice.post("/v1/prompts", body | {"name": f"{salt}-{name}"})
        operator = server.sending({"x-api-key": "sk-operator-1"})
        assert not orphans(operator)
        tenants.write_text(BOB)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(orphans(operator)) == 6)
        yield operator


def orphans(server):
    return {pin["name"]: pin for pin in server.request("/v1/orphans")[1]["data"]}


def url_of(server, name):
    return f"/v1/orphans/{orphans(server)[name]['namespace']}"


def as_bob(server):
    return server.sending({"x-api-key": "sk-bob-12345"})


def test_only_an_operator_reaches_them(server):
    url, bob = url_of(server, "clashing-first"), as_bob(server)
    assert bob.request("/v1/orphans")[0] == 403
    assert bob.request(url, {"tenant": "bob"})[0] == 403
    assert bob.request(url, method="DELETE")[0] == 403


def test_they_are_handed_over_with_their_expiry(server):
    url, before = url_of(server, "moved-first"), orphans(server)["moved-first"]
    assert server.request(url, {"tenant": "alice"})[0] == 400
    assert server.request(url, {"tenant": "bob", "nme": "moved-first"})[0] == 400
    server.post(url, {"tenant": "bob", "cache_salt": "new"})
    pins = as_bob(server).request("/v1/prompts?cache_salt=new")[1]["data"]
    assert [pin["name"] for pin in pins] == ["moved-first", "moved-second"]
    assert (before["tier"], pins[0]["tier"]) == ("none", "memory")
    assert abs(pins[0]["expires_at"] - before["expires_at"]) < 60
    assert server.request(url, {"tenant": "bob"})[0] == 404


def test_none_replaces_a_pin_of_the_new_tenant(server):
    as_bob(server).post("/v1/prompts", {"name": "clashing-second", "prompt": [301]})
    assert server.request(url_of(server, "clashing-first"), {"tenant": "bob"})[0] == 409
    assert {"clashing-first", "clashing-second"} <= set(orphans(server))


def test_a_crash_brings_back_orphans_as_such_and_none_that_was_deleted(server):
    url = url_of(server, "deleted-first")
    assert server.request(f"{url}?nme=deleted-first", method="DELETE")[0] == 400
    assert server.request(f"{url}?name=deleted-first", method="DELETE")[0] == 200
    server.replace("scheduler")
    assert "deleted-first" not in orphans(server)
    assert orphans(server)["deleted-second"]["tier"] == "none"

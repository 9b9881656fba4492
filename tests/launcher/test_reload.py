"""Named tenants, and SIGHUP, on real processes."""

import signal

import pytest

from tests.support.scripted import ScriptedServer
from tests.support.server import frames, text_of, wait_until

ROLES = 'operator_keys = ["op"]\nmetrics_keys = ["prom"]\n'
CHAT = [{"role": "user", "content": "moon"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def server(folder):
    (folder / "keys").write_text("plain\n")
    (folder / "tenants").write_text(ROLES)
    (folder / "system").write_text("The red cat " * 12)
    flags = ["--api-key-file", folder / "keys", "--tenants-file", folder / "tenants"]
    with ScriptedServer(folder, *flags, "--system-prompt-file", folder / "system") as server:
        yield server.wait_ready()
        assert "read 3 API keys (1 plain, 1 operator, 1 metrics)" in server.log
        assert "Traceback" not in server.log


@pytest.fixture
def reload(server, folder):
    def reload(expected="reloaded . API keys", **files):
        count = len(server.log)
        for name, text in files.items():
            (folder / name).write_text(text)
        for process in [server.process, *server.workers().values()]:
            process.send_signal(signal.SIGHUP)
        server.wait_for_log(rf"(?s)\A.{{{count}}}.*{expected}")

    reload(keys="plain\n", tenants=ROLES)
    return reload


def using(server, key):
    return server.sending({"x-api-key": key})


def status(server, key, path, body=None):
    with using(server, key).connect(path, body) as connection:
        return connection.getresponse().status


def test_a_plain_keys_owner_becomes_a_named_tenant_under_a_running_stream(server, reload):
    plain, workers = using(server, "plain"), server.workers()
    plain.post("/v1/prompts", {"name": "kept", "prompt": [301] * 40})
    server.say(" red", seconds_a_step=0.01)
    with plain.connect("/v1/completions", {"prompt": "The", "max_tokens": 60, "stream": True}) as c:
        chunks = frames(c.getresponse())
        first = next(chunks)
        reload(keys="other", tenants=ROLES + '[tenants.a]\nkeys = ["new"]\ninherits = "plain"')
        assert "".join(text_of(each["choices"][0]) for each in [first, *chunks][:-1]) == " red" * 60
    assert status(server, "plain", "/v1/models") == 401
    (pin,) = using(server, "new").request("/v1/prompts")[1]["data"]
    assert (pin["name"], pin["tier"], server.workers()) == ("kept", "memory", workers)


@pytest.mark.parametrize("files", [{"keys": ""}, {"keys": "# none"}, {"tenants": "[tenants"}])
def test_bad_files_leave_the_old_keys_and_never_open_the_server(server, reload, files):
    reload("ERROR: keeping the old keys", **files)
    assert [status(server, key, "/v1/models") for key in ("plain", "op", "")] == [200, 200, 401]


@pytest.mark.parametrize("path", ["/metrics", "/v1/stats"])
def test_totals_are_for_operators_and_metrics_keys_once_tenants_are_named(server, reload, path):
    assert status(server, "plain", path) == 200
    reload(tenants=ROLES + 'tenants.alice.keys = ["a"]')
    assert [status(server, key, path) for key in ("plain", "a", "op", "prom")] == [
        403,
        403,
        200,
        200,
    ]


def test_a_metrics_key_opens_nothing_else(server, reload):
    assert {status(server, "prom", path) for path in ("/v1/models", "/slots", "/props")} == {403}
    assert status(server, "prom", "/v1/completions", {"prompt": "The"}) == 403


def test_a_new_system_prompt_is_cached_outlives_restarts_and_outlasts_bad_ones(server, reload):
    def usage(salt):
        counts = using(server, "op").chat(CHAT, max_tokens=1, cache_salt=salt)["usage"]
        return counts["prompt_tokens"], counts["prompt_tokens_details"]["cached_tokens"]

    old = usage("1")
    reload("reloaded the system prompt", system="The blue moon " * 24)
    new = usage("2")
    assert new[0] - old[0] == new[1] - old[1] > 30
    reload("keeping the old system prompt: .* is empty", system=" ")
    reload("keeping the old system prompt: .* tokens", system="The cat " * 600)
    server.replace("tokenizer-0")
    server.replace("scheduler")
    assert usage("3") == new


def test_sighup_at_any_time_while_loading_kills_nothing_and_reloads_the_keys(tmp_path):
    (keys := tmp_path / "keys").write_text("old")
    with ScriptedServer(tmp_path, "--api-key-file", keys, loads_for_ever=True) as server:
        wait_until(server.workers)

        def signal_all():
            for process in [server.process, *server.workers().values()]:
                process.send_signal(signal.SIGHUP)
            return "loading weights" in server.log or server.process.poll() is not None

        wait_until(signal_all)
        keys.write_text("new\nnewer")
        signal_all()
        server.wait_for_log(r"reloaded 2 API keys \(2 plain\)")
        assert [status(server, key, "/v1/requests") for key in ("old", "new")] == [401, 200]

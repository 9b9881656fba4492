"""Keys from flags, variables and files, as people write them."""

import argparse

import pytest

from stoker.cli.clients.target_flags import add_target_flags, read_target
from stoker.cli.command import build_parser, run
from stoker.cli.keys import read_keys
from stoker.frontend.http.keyring import KEY_VARIABLES, Keyring
from stoker.ipc.errors import StartupError


@pytest.fixture
def keyring(tmp_path):
    def read(*flags, **files):
        for flag, text in files.items():
            (tmp_path / flag).write_text(text)
            flags += (f"--{flag.replace('_', '-')}", str(tmp_path / flag))
        return Keyring(read_keys(build_parser().parse_args(["serve", "-m", "m", *flags])))

    return read


@pytest.mark.parametrize(
    "line",
    [
        "api_key",
        "API-Key",
        "keys",
        "OPENAI_API_KEY",
        "[prod]",
        "alice:",
        "---",
        "API_KEY=sk-s3",
        "API_KEY=",
        "bob=sk-s3",
        "api_key:sk-s3",
        "<your-key>",
        "${KEY}",
        "sk-s3...abc",
        "```text",
        "//old",
        "1.23457E+19",
    ],
)
def test_a_line_that_is_evidently_no_key_is_refused(keyring, line):
    with pytest.raises(StartupError, match="line 2 of --api-key-file") as refusal:
        keyring(api_key_file=f"good\n{line}\n")
    assert "sk-s3" not in str(refusal.value)


def test_odd_but_real_keys_still_work(keyring):
    keys = ["secret", "my-api-key", "dGVzdA==", "a+b/c=", "user:pass", "$2b$12$abc", "12345"]
    found = keyring(api_key_file="\n".join(keys))
    assert all(map(found.find, keys))
    assert found.describe() == "7 API keys (7 plain)"


@pytest.mark.parametrize("name", KEY_VARIABLES)
def test_a_variable_closes_the_server_and_our_clients_send_it_to_this_machine_only(
    keyring, monkeypatch, name
):
    monkeypatch.setenv(name, "one, two")
    assert all(map(keyring("--api-key", "three").find, ["one", "two", "three"]))
    add_target_flags((parser := argparse.ArgumentParser()).add_argument)
    parser.set_defaults(model=None, endpoint="chat", timeout=None)
    lines = [[], ["--api-key", "own"], ["--url", "https://llm.example"]]
    sent = [read_target(parser.parse_args(line), {}).api_key for line in lines]
    assert sent == ["one", "own", None]


def test_our_own_variable_may_not_be_empty(keyring, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert not keyring().has_keys
    monkeypatch.setenv("STOKER_API_KEY", "")
    with pytest.raises(StartupError, match="STOKER_API_KEY is empty"):
        keyring()


def test_a_tenant_keeps_its_id_whatever_its_keys_and_can_inherit_a_plain_keys(keyring):
    before = keyring("--api-key", "old", tenants_file='[tenants.a]\nkeys = ["1", "2"]')
    after = keyring(tenants_file='tenants.a.keys=["3"]\ntenants.b={keys=["4"], inherits="old"}')
    assert before.find("1") == before.find("2") == after.find("3")
    assert before.find("old").tenant == after.find("4").tenant
    assert after.find("old") is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[tenants.a]\nkeys = [sk-s3]", "not valid TOML at line 2"),
        ('x = {sk-s3 = "a", sk-s3 = "b"}', "not valid TOML"),
        ('sk-s3 = "alice"', "unknown field on top"),
        ('[tenants.a]\nkeys = "sk-s3"', "at tenants[...].keys"),
        ('[tenants.a]\nkeys = ["1"]\noperator_keys = ["sk-s3"]', "unknown field at tenants"),
        ('[tenants.sk-s3]\nkeys = ["sk-s3"]', "a name that is no key"),
        ('[tenants.a]\nkeys = ["API_KEY=sk-s3"]', "key 1 of tenant 'a'"),
        ('[tenants.a]\nkeys = [""]', "key 1 of tenant 'a'"),
        ('metrics_keys = ["sk-s3"]\n[tenants.a]\nkeys = ["sk-s3"]', "have the same key"),
        ('tenants.a={keys=[],inherits="sk-s3"}\ntenants.b={keys=[],inherits="sk-s3"}', "inherit"),
        ('[tenants.operator]\nkeys = ["sk-s3"]', "operator_keys' own"),
        ("[tenants.a]\nkeys = []", "has no key"),
        ('metrics_keys = ["sk-s3"]', "only metrics_keys"),
    ],
)
def test_a_bad_tenants_file_is_refused_without_repeating_a_key(keyring, text, words):
    with pytest.raises(StartupError) as refusal:
        keyring(tenants_file=text)
    assert words in str(refusal.value)
    assert "sk-s3" not in str(refusal.value)


@pytest.mark.parametrize(
    "line",
    [
        "serve -m m --api-key a sk-s3",
        "serve -m m --apikey=sk-s3",
        "serve -m m --api=sk-s3",
        "serve -m m --api-key-file sk-s3",
        "--api-key sk-s3 serve -m m",
        "chat --apikey sk-s3",
        "parallel --api-key a sk-s3",
        "bench --api_key=sk-s3",
    ],
)
def test_a_key_in_the_wrong_place_on_the_command_line_is_not_repeated(line, capsys):
    with pytest.raises(SystemExit):
        raise SystemExit(run(line.split()))
    errors = capsys.readouterr().err
    assert "error" in errors
    assert "sk-s3" not in errors

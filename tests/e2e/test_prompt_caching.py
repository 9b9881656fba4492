"""Pins, tenants and KV files, on real processes and a tiny model."""

import random
from urllib.parse import quote

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.server import Server, wait_until
from tests.support.tiny_tokenizer import write_tokenizer

SYSTEM_PROMPT = "The cat sat.\nThe moon" + " red blue" * 40
QUESTION = [{"role": "user", "content": "The cat"}]
KEYS = ["sk-alice-0123456789", "sk-bob-0123456789"]
EXACT = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 2}


def fresh(seed, length=150):
    return random.Random(seed).choices(range(5, 300), k=length)


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def pins(client, query=""):
    status, reply = client.request(f"/v1/prompts{query}")
    assert status == 200, reply
    return {pin["name"]: pin for pin in reply["data"]}


def export(client, name, query=""):
    with client.connect(f"/v1/prompts/{quote(name, safe='')}/kv{query}") as connection:
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return response.read()


def put(client, name, data, query=""):
    return client.request(f"/v1/prompts/{name}/kv{query}", data, method="PUT")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return write_tokenizer(write_checkpoint(folder, num_attention_heads=4, num_key_value_heads=2))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "system.txt").write_text(SYSTEM_PROMPT + "\n", "utf-16", newline="\r\n")
    (folder / "keys.txt").write_text("\n".join(KEYS))
    return folder


@pytest.fixture(scope="module")
def server(model, files):
    flags = ["--system-prompt-file", files / "system.txt", "--api-key-file", files / "keys.txt"]
    with Server("-m", model, "--num-tokens", 4096, "--cache-dir", files / "kv", *flags) as server:
        yield server.wait_ready()
        assert "Traceback" not in server.log


@pytest.fixture
def alice(server):
    return server.sending({"Authorization": f"Bearer {KEYS[0]}"})


@pytest.fixture
def bob(server):
    return server.sending({"x-api-key": KEYS[1]})


def test_every_route_but_health_needs_a_key(server):
    assert server.request("/health")[0] == 200
    wrong = [{}, {"Authorization": f"Bearer {KEYS[0]}x"}, {"Authorization": f"Basic {KEYS[0]}"}]
    for path in ("/v1/models", "/v1/completions", "/v1/prompts", "/v1/prompts/a/kv", "/other"):
        for headers in [*wrong, {"x-api-key": "\xff"}]:
            status, reply = server.request(path, headers=headers)
            assert (status, reply["error"]["code"]) == (401, "invalid_api_key")


def test_the_system_prompt_is_ready_for_every_tenant(alice, bob):
    spelled_out = [{"role": "system", "content": SYSTEM_PROMPT}, *QUESTION]
    first, second = alice.chat(QUESTION, max_tokens=1), bob.chat(spelled_out, max_tokens=1)
    assert first["usage"] == second["usage"]
    assert cached(first) == int(alice.wait_for_log(r"system prompt \((\d+) tokens")[1]) > 80
    assert cached(alice.chat(QUESTION, max_tokens=1, cache_prompt=False)) == 0


def test_a_pin_is_hit_listed_and_deleted(alice):
    name, messages = "../{a}/ é%2F\n?", [{"role": "system", "content": " moon" * 100}]
    pin = alice.post("/v1/prompts", {"name": name, "messages": messages})
    assert cached(alice.chat(messages + QUESTION, max_tokens=1)) == pin["tokens"] > 100
    listed = pins(alice)[name]
    assert (listed["hits"], listed["tier"], listed["on_disk"]) == (1, "memory", True)
    assert export(alice, name)
    path = f"/v1/prompts/{quote(name, safe='')}"
    assert [alice.request(path, method="DELETE")[0] for _ in range(2)] == [200, 404]
    assert name not in pins(alice)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": "a", "name": ""}, "name"),
        ({"prompt": "a", "name": ".."}, "name"),
        ({}, "messages"),
        ({"prompt": "a", "messages": QUESTION}, "messages"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [10**6]}, "prompt"),
        ({"prompt": [5] * 3000}, "prompt"),
        ({"prompt": "a", "ttl": 0}, "ttl"),
        ({"prompt": "a", "cache_prefix_tokens": 1}, "cache_prefix_tokens"),
        ({"prompt": "a", "tools": [{}]}, "tools"),
        ({"messages": QUESTION, "tools": [{"type": "function"}]}, "tools[0].function"),
    ],
)
def test_a_bad_pin_names_the_field(alice, body, param):
    status, reply = alice.request("/v1/prompts", {"name": "bad"} | body)
    assert (status, reply["error"]["param"]) == (400, param)
    assert "bad" not in pins(alice)


def test_a_pin_expires(alice):
    pin = alice.post("/v1/prompts", {"name": "brief", "prompt": "The cat", "ttl": 0.3})
    assert pin["expires_at"] - pin["created_at"] in (0, 1)
    wait_until(lambda: "brief" not in pins(alice))


def test_only_what_a_request_asks_to_keep_is_kept(alice):
    for seed, (fields, kept) in enumerate(
        [({}, 149), ({"cache_prefix_tokens": 37}, 37), ({"cache_prompt": False}, 0)]
    ):
        warmed = alice.complete([300 + seed, *fresh("kept", 149)], max_tokens=0, **fields)
        assert warmed["usage"]["completion_tokens"] == 0
        assert cached(alice.complete([300 + seed, *fresh("kept", 149)], max_tokens=1)) == kept


def test_keys_and_salts_share_nothing(server, files, alice, bob):
    prompt = fresh("secret")
    alice.post("/v1/prompts", {"name": "secret", "prompt": prompt, "cache_salt": "s"})
    assert cached(alice.complete([*prompt, 5], cache_salt="s")) == len(prompt)
    for client, salt in ((alice, None), (alice, "t"), (bob, "s")):
        query = f"?cache_salt={salt}" if salt else ""
        assert cached(client.complete([*prompt, 5], cache_salt=salt)) == 0
        assert "secret" not in pins(client, query)
        assert client.request(f"/v1/prompts/secret/kv{query}")[0] == 404
        assert client.request(f"/v1/prompts/secret{query}", method="DELETE")[0] == 404
    assert export(alice, "secret", "?cache_salt=s")
    assert alice.request("/v1/prompts/secret?cache_salt=s", method="DELETE")[0] == 200

    stored = [path.read_bytes() for path in (files / "kv").rglob("*") if path.is_file()]
    assert not any(key.encode() in data for key in KEYS for data in [*stored, server.log.encode()])


def test_a_file_moves_between_tenants_and_a_damaged_one_is_refused(files, alice, bob):
    prompt = fresh("moved")
    alice.post("/v1/prompts", {"name": "moved", "prompt": prompt})
    data = export(alice, "moved")
    flipped = bytearray(data)
    flipped[len(data) // 2] ^= 1
    for bad, reason in [(flipped, "checksum"), (data[:-9], "truncated"), (b"hello", "")]:
        status, reply = put(bob, "copy", bytes(bad))
        assert (status, "copy" in pins(bob)) == (400, False)
        assert reason in reply["error"]["message"]
    status, pin = put(bob, "copy", data, "?ttl=1000")
    assert (status, pin["tokens"], pin["expires_at"] - pin["created_at"]) == (200, 150, 1000)
    theirs, ours = bob.complete([*prompt, 5], **EXACT), alice.complete([*prompt, 5], **EXACT)
    assert (cached(theirs), theirs["choices"]) == (150, ours["choices"])


def test_an_upload_is_bounded_and_one_that_breaks_off_leaves_nothing(files, alice):
    assert alice.request("/v1/prompts/a/kv", b"", "PUT", {"Content-Length": 2**40})[0] == 413
    with alice.connect("/v1/prompts/a/kv", b"half", "PUT", {"Content-Length": 8}):
        wait_until(lambda: list(files.glob("kv/transfers/*")))
    wait_until(lambda: not list(files.glob("kv/transfers/*")))


def test_a_second_server_on_the_folder_is_refused(model, files, alice):
    with Server("-m", model, "--num-tokens", 512, "--cache-dir", files / "kv") as second:
        assert second.process.wait(60) == 1
        assert str(files / "kv") in second.log.splitlines()[-1]
    assert alice.post("/v1/prompts", {"name": "still", "prompt": fresh("still")})["on_disk"]


def test_pins_outlive_a_kill_and_other_prefixes_a_shutdown(model, tmp_path):
    flags = ["-m", model, "--num-tokens", 2048, "--cache-dir", tmp_path]
    pinned, plain = fresh("pinned"), fresh("plain")
    with Server(*flags) as server:
        server.wait_ready().post("/v1/prompts", {"name": "rules", "prompt": pinned})
        expected = [server.complete([*p, 5], cache_prompt=False, **EXACT) for p in (pinned, plain)]
        server.kill()
    with Server(*flags) as server:
        reply = server.wait_ready().complete([*pinned, 5], **EXACT)
        assert (cached(reply), reply["choices"]) == (150, expected[0]["choices"])
        server.complete(plain, max_tokens=0)
        server.press_ctrl_c()
        assert server.process.wait(60) == 0
        assert "saved the cache" in server.log
    with Server(*flags) as server:
        reply = server.wait_ready().complete([*plain, 5], **EXACT)
        assert (cached(reply), reply["choices"]) == (150, expected[1]["choices"])
        assert list(pins(server)) == ["rules"]


def test_a_file_serves_another_back_end_on_two_ranks(model, alice):
    prompt = fresh("ranks")
    alice.post("/v1/prompts", {"name": "ranks", "prompt": prompt})
    data = export(alice, "ranks")
    with Server(
        "-m", model, "--num-tokens", 512, "--backend", "reference", "--tp-size", 2
    ) as other:
        assert put(other.wait_ready(), "ranks", data)[0] == 200
        replies = [each.complete([*prompt, 5], **EXACT) for each in (other, alice)]
        assert put(alice, "back", export(other, "ranks"), "?cache_salt=back")[0] == 200
    replies.append(alice.complete([*prompt, 5], cache_salt="back", **EXACT))
    assert list(map(cached, replies)) == [150] * 3
    theirs, ours, back = (reply["choices"][0]["logprobs"]["token_logprobs"] for reply in replies)
    assert theirs[0] == pytest.approx(ours[0], abs=0.05)
    assert back == ours


def test_every_replica_has_every_pin(model, files, alice):
    flags = ["--dp-size", 2, "--num-tokens", 1024, "--system-prompt-file", files / "system.txt"]
    prompts = {"posted": fresh("posted"), "imported": fresh("imported")}
    alice.post("/v1/prompts", {"name": "imported", "prompt": prompts["imported"]})
    with Server("-m", model, *flags) as server:
        server.wait_ready().post("/v1/prompts", {"name": "posted", "prompt": prompts["posted"]})
        assert put(server, "imported", export(alice, "imported"))[0] == 200
        for name, prompt in prompts.items():  # so many at once spread over both replicas
            assert cached(server.complete([[*prompt, 5 + i] for i in range(24)])) == 24 * 150
            assert pins(server)[name]["hits"] == 24
        status, reply = server.request("/v1/prompts", {"name": "huge", "prompt": fresh(0, 600)})
        assert (status, reply["error"]["code"]) == (409, "no_room")
        assert "600" in reply["error"]["message"]
        assert sorted(pins(server)) == sorted(prompts)


@pytest.mark.parametrize(
    "flag", ["--num-tokens", pytest.param("--max-seq-len-override", marks=pytest.mark.slow)]
)
def test_a_system_prompt_that_does_not_fit_is_one_line(model, files, flag):
    with Server("-m", model, "--system-prompt-file", files / "system.txt", flag, 64) as server:
        assert server.process.wait(60) == 1
        assert "Traceback" not in server.log
        assert server.log.endswith(f" of 64; shorten it or raise {flag}\n")

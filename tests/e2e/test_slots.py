"""Saving and restoring slots, on real processes and a tiny model."""

import random

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.server import Server
from tests.support.tiny_tokenizer import write_tokenizer

EXACT = {"temperature": 0, "n_predict": 6, "ignore_eos": True, "return_tokens": True, "n_probs": 2}
POOL = 1024


def fresh(seed, length=300):
    return random.Random(seed).choices(range(5, 300), k=length)


def complete(client, prompt, **fields):
    return client.post("/completion", {"prompt": prompt} | EXACT | fields)


def act(client, action, name, slot=0):
    return client.request(f"/slots/{slot}?action={action}", {"filename": name})


def start(model, folder, *flags):
    keys = ["--api-key", "alice,bob"]
    return Server("-m", model, "--num-tokens", POOL, "--slot-save-path", folder, *keys, *flags)


def client_of(server, key="alice"):
    return server.sending({"x-api-key": key})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("slots") / "new"


@pytest.fixture(scope="module")
def server(model, folder):
    with start(model, folder, "-np", 1, "--temp", 1, "--top-k", 9) as server:
        yield server.wait_ready()
        assert "Traceback" not in server.log


@pytest.fixture
def alice(server):
    return client_of(server)


def test_a_saved_slot_is_a_hit_on_every_replica_after_a_restart(model, folder, alice, tmp_path):
    first = complete(alice, fresh(1))
    assert act(alice, "save", "talk é.bin")[1]["n_saved"] == first["tokens_cached"] == 305
    prompt = fresh(1) + first["tokens"] + [7]
    expected = complete(alice, prompt, cache_prompt=False)["completion_probabilities"]
    with start(model, folder, "--dp-size", 2, "--cache-dir", tmp_path) as other:
        client = client_of(other.wait_ready())
        status, reply = act(client, "restore", "talk é.bin", slot=2)
        assert (status, reply["n_restored"]) == (200, 305)
        for reply in complete(client, prompt, n=8, id_slot=2):
            assert reply["timings"]["cache_n"] >= 305
            assert reply["completion_probabilities"] == expected
        assert act(client, "save", "again", slot=2)[1]["n_saved"] == len(prompt) + 5
        assert client.request("/v1/prompts")[1]["data"] == []
        other.kill()
    assert not list(tmp_path.rglob("pins/*"))


def test_a_slot_saves_after_eviction_and_while_pins_fill_their_share(alice, folder):
    alice.complete(fresh(2), max_tokens=1)
    act(alice, "save", "warm")
    alice.post("/v1/prompts", {"name": "all", "prompt": fresh(3, POOL // 2)})
    for seed in (4, 5):
        complete(alice, fresh(seed, 480), id_slot=seed)
    status, reply = act(alice, "save", "cold")
    (warm,), (cold,) = folder.rglob("warm"), folder.rglob("cold")
    assert (status, reply["n_written"]) == (200, cold.stat().st_size)
    assert cold.read_bytes() == warm.read_bytes()
    complete(alice, fresh(6, 480), id_slot=6)
    assert act(alice, "restore", "cold")[1]["n_read"] == reply["n_written"]
    assert complete(alice, [*fresh(2), 7])["timings"]["cache_n"] == 300
    alice.request("/v1/prompts/all", method="DELETE")
    assert not list(folder.rglob("*.part"))


def test_no_key_sees_anothers_slots_or_files(server, alice):
    bob = client_of(server, "bob")
    complete(alice, fresh(7))
    act(alice, "save", "mine")
    assert "id_task" not in bob.request("/slots")[1][0]
    assert act(bob, "restore", "mine")[0] == 400
    assert act(bob, "save", "mine")[1]["n_saved"] == 0
    assert act(bob, "restore", "mine")[1]["n_restored"] == 0
    assert act(alice, "restore", "mine")[1]["n_restored"] == 305
    status, reply = server.request("/slots")
    assert status == reply["error"]["code"] == 401


@pytest.mark.parametrize(
    "name",
    ["", "..", "../a", "/a", "a\\b", ".unfinished", "a\0", "a\n", "a\u202e", "é" * 128, "a ", 7],
)
def test_an_unsafe_name_is_refused(alice, name):
    for action in ("save", "restore"):
        status, reply = act(alice, action, name)
        assert status == 400
        assert "'filename'" in reply["error"]["message"]


def test_a_file_that_cannot_be_used_says_why_and_leaves_the_slot(alice, folder):
    complete(alice, fresh(8))
    act(alice, "save", "broken")
    (path,) = folder.rglob("broken")
    files = {"truncated": path.read_bytes()[:-9], "llama.cpp saved it": b"qsgg\3\0\0\0" * 5}
    for reason, data in files.items():
        path.write_bytes(data)
        status, reply = act(alice, "restore", "broken")
        assert status == 400
        assert reason in reply["error"]["message"]
    assert act(alice, "erase", None)[1]["n_erased"] == 305


def test_sampling_flags_are_the_defaults(alice):
    params = alice.request("/props")[1]["default_generation_settings"]["params"]
    assert (params["temperature"], params["top_k"], params["top_p"]) == (1, 9, 0.95)

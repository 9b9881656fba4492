"""What one key brings to a whole server leaves room for another."""

import json
from contextlib import ExitStack

import pytest

from stoker.frontend.limits import MAX_REQUEST_BYTES
from tests.support.apis import CHAT, COMPLETIONS, HELLO, NATIVE
from tests.support.scripted import ScriptedServer
from tests.support.server import frames, wait_until


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    flags = ["--max-running-requests", 2, "--max-queued-requests", 2]
    flags += ["--api-key", "key-of-alice,key-of-bob"]
    with ScriptedServer(tmp_path_factory.mktemp("narrow"), *flags) as server:
        yield server.wait_ready()
        assert "Traceback" not in server.log


@pytest.mark.parametrize("stream", [False, True])
def test_a_tenant_with_nothing_open_gets_a_place_in_a_full_queue(narrow, stream):
    alice, bob = (narrow.sending({"x-api-key": f"key-of-{name}"}) for name in ("alice", "bob"))
    narrow.say(" cat", seconds_a_step=0.05)
    body = {"prompt": "The", "max_tokens": 500, "stream": stream}

    def num_open():
        sequences = alice.request("/v1/stats")[1]["sequences"]
        return sequences["running"] + sequences["waiting"]

    with ExitStack() as stack:
        for count in range(1, 5):
            newest = stack.enter_context(alice.connect(COMPLETIONS, body))
            wait_until(lambda count=count: num_open() == count)
        status, refusal = alice.request(COMPLETIONS, body)
        assert status == 429
        assert bob.complete("The", max_tokens=1)["choices"][0]["text"] == " cat"
        response = stack.enter_context(newest.getresponse())
        if stream:
            assert list(frames(response)) == [refusal]
        else:
            assert (response.status, json.load(response)) == (429, refusal)
    wait_until(lambda: not num_open())


def test_a_reply_that_could_never_be_held_is_refused_at_once(scripted):
    body = {"prompt": ["a"] * 16, "n_cmpl": 128, "n_probs": 100, "n_predict": 400}
    num_received = len(scripted.received())
    status, reply = scripted.request(NATIVE, body | {"ignore_eos": True})
    assert (status, str(MAX_REQUEST_BYTES) in reply["error"]["message"]) == (400, True)
    assert len(scripted.received()) == num_received


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, NATIVE])
def test_a_long_reply_is_sent_in_pieces_that_join(scripted, path):
    scripted.say(" cat")
    body = {"n": 16, "max_tokens": 150, "n_probs": 5}
    body |= {"messages": HELLO} if path == CHAT else {"prompt": [300] * 9}
    with scripted.connect(path, body) as connection:
        response = connection.getresponse()
        assert response.getheader("Transfer-Encoding") == "chunked"
        reply = json.load(response)
    choices = reply if path == NATIVE else reply["choices"]
    assert [choice["index"] for choice in choices] == list(range(16))
    for choice in choices:
        entries = choice.get("completion_probabilities") or next(iter(choice["logprobs"].values()))
        assert len(entries) == 150


def test_a_streamed_echo_comes_first_for_each_choice(scripted):
    body = {"prompt": [300] * 400, "n": 16, "echo": True, "logprobs": 5, "max_tokens": 1}
    firsts = {}
    for chunk in scripted.stream(COMPLETIONS, body):
        (choice,) = chunk["choices"]
        firsts.setdefault(choice["index"], (choice["text"], choice["logprobs"]))
    assert len(firsts[0][1]["tokens"]) == 400
    assert list(firsts.values()) == [firsts[0]] * 16

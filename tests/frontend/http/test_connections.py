"""Clients that leave, or that bring too much, cost the others nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker.ipc.sequences import Abort
from tests.support.server import frames, text_of, wait_until


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_has_all_its_choices_aborted(scripted, stream):
    scripted.say(" cat", seconds_a_step=0.05)
    before = len(scripted.received())
    body = {"prompt": "The", "max_tokens": 500, "n": 2, "stream": stream}
    with scripted.connect("/v1/completions", body):
        wait_until(lambda: len(scripted.received()) == before + 2)
    ids = [sequence.id for sequence in scripted.received()[before:]]
    wait_until(lambda: Abort(ids) in scripted.received(Abort), seconds=20)


def test_a_client_that_leaves_during_its_upload_is_forgotten(scripted):
    with scripted.connect("/v1/completions", b'{"prompt":', headers={"Content-Length": "99"}):
        assert scripted.request("/health") == (200, {"status": "ok"})


def test_a_huge_message_is_refused_while_a_stream_flows(scripted):
    scripted.say(" cat", seconds_a_step=0.01)
    huge = {"messages": [{"role": "user", "content": " cat" * 10**6}]}
    body = {"prompt": "The", "max_tokens": 50, "stream": True}
    with scripted.connect("/v1/completions", body) as connection:
        status, reply = scripted.request("/v1/chat/completions", huge)
        *chunks, _ = frames(connection.getresponse())
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert "".join(text_of(chunk["choices"][0]) for chunk in chunks) == " cat" * 50


def test_many_streams_each_get_their_own_tokens(scripted):
    scripted.say(" cat", seconds_a_step=0.002)

    def text(length):
        body = {"prompt": f"{length}", "max_tokens": length, "echo": True}
        return "".join(text_of(c["choices"][0]) for c in scripted.stream("/v1/completions", body))

    with ThreadPoolExecutor(64) as pool:
        texts = list(pool.map(text, range(100, 164)))
    assert texts == [f"{length}" + " cat" * length for length in range(100, 164)]

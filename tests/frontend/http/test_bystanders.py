"""Streams that are running or waiting go on, whatever comes beside them."""

import time
from contextlib import ExitStack

import pytest

from tests.support.scripted import ScriptedServer
from tests.support.server import frames, text_of, wait_until
from tests.support.tiny_tokenizer import VOCAB_SIZE

COMPLETIONS = "/v1/completions"
STREAM = {"prompt": [300], "max_tokens": 30, "stream": True}


def text(chunks):
    return "".join(text_of(chunk["choices"][0]) for chunk in chunks if chunk != "[DONE]")


def test_a_stream_runs_on_past_requests_with_ids_outside_the_vocabulary(scripted):
    scripted.say(" cat", seconds_a_step=0.005)
    with scripted.connect(COMPLETIONS, STREAM) as connection:
        chunks = frames(connection.getresponse())
        first = next(chunks)
        for id in VOCAB_SIZE, -3:
            for field, value in ("prompt", [300, id]), ("logit_bias", {id: 1}):
                status, reply = scripted.request(COMPLETIONS, STREAM | {field: value})
                assert (status, reply["error"]["param"][: len(field)]) == (400, field)
        assert text([first, *chunks]) == " cat" * 30


def test_health_and_streams_do_not_wait_for_a_4_mb_message(scripted):
    """The tokenizers stand still, so whatever is answered meanwhile did not wait for it."""
    scripted.say(" cat")
    huge = {"messages": [{"role": "user", "content": " cat" * 10**6}]}
    with ExitStack() as connections:
        with ExitStack() as pause:
            for name, worker in scripted.workers().items():
                if name.startswith("tokenizer"):
                    worker.suspend()
                    pause.callback(worker.resume)
            waiting = connections.enter_context(scripted.connect("/v1/chat/completions", huge))
            assert text(scripted.stream(COMPLETIONS, STREAM)) == " cat" * 30
            assert scripted.request("/health") == (200, {"status": "ok"})
        assert waiting.getresponse().status == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages_long_before_its_limit(scripted, stream):
    def stats():
        return scripted.request("/v1/stats")[1]

    scripted.say(" cat", seconds_a_step=0.02)
    before = stats()["requests"]
    with scripted.connect(COMPLETIONS, STREAM | {"max_tokens": 500, "stream": stream}):
        wait_until(lambda: stats()["kv"]["running_tokens"])
    wait_until(lambda: not stats()["kv"]["running_tokens"])
    after = stats()["requests"]
    assert (after["aborted"], after["completed"]) == (before["aborted"] + 1, before["completed"])
    assert after["completion_tokens_total"] - before["completion_tokens_total"] < 500


@pytest.mark.slow
def test_a_stream_that_waits_10_s_in_the_queue_is_pinged_throughout(tmp_path):
    with ScriptedServer(tmp_path, "--max-running-requests", 1) as server, ExitStack() as ahead:
        server.wait_ready().say(" cat", seconds_a_step=0.2)
        running = ahead.enter_context(server.connect(COMPLETIONS, STREAM | {"max_tokens": 500}))
        next(frames(ahead.enter_context(running.getresponse())))
        body = STREAM | {"max_tokens": 2, "sse_ping_interval": 1}
        with server.connect(COMPLETIONS, body) as connection:
            response, began = connection.getresponse(), time.monotonic()
            assert response.read(30) == b":\n\n" * 10
            assert time.monotonic() - began > 9
            ahead.close()
            assert text(frames(response)) == " cat cat"

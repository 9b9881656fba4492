"""What SIGTERM does to open requests."""

import pytest

from tests.support.scripted import ScriptedServer
from tests.support.server import frames

STREAM = {"prompt": "The", "max_tokens": 500, "stream": True}


def test_open_requests_finish_even_through_a_crash_and_new_ones_are_refused(tmp_path):
    with ScriptedServer(tmp_path, "--drain-timeout", 100) as server:
        server.wait_ready().say(" cat", seconds_a_step=0.1)
        with server.connect("/v1/completions", STREAM) as connection:
            chunks = frames(connection.getresponse())
            first = next(chunks)
            server.process.terminate()
            server.wait_for_log("draining")
            for status, body in (
                server.request("/health"),
                server.request("/v1/completions", STREAM),
            ):
                assert (status, body["error"]["code"]) == (503, "draining")
            assert server.request("/v1/stats")[0] == 200
            server.say(" cat")
            server.workers()["scheduler"].kill()
            *rest, done = chunks
        assert "".join(chunk["choices"][0]["text"] for chunk in [first, *rest]) == " cat" * 500
        assert (done, server.process.wait(20)) == ("[DONE]", 0)


@pytest.mark.parametrize(("seconds", "signals_again"), [(1, False), (1000, True)])
def test_the_timeout_or_a_second_signal_ends_the_drain(tmp_path, seconds, signals_again):
    with ScriptedServer(tmp_path, "--drain-timeout", seconds) as server:
        server.wait_ready().say(" cat", seconds_a_step=0.1)
        with server.connect("/v1/completions", STREAM) as connection:
            chunks = frames(connection.getresponse())
            next(chunks)
            server.process.terminate()
            server.wait_for_log("draining")
            if signals_again:
                server.process.terminate()
            assert "shutting down" in list(chunks)[-1]["error"]["message"]
        assert server.process.wait(20) == 0

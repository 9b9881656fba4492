"""Pings and progress."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest

from stoker.frontend.http import streaming
from tests.support.scripted import ScriptedServer
from tests.support.server import frames

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """Runs one sequence at a time, and pings every second."""
    flags = ["--max-running-requests", 1, "--sse-ping-interval", 1, "--max-seq-len-override", 4096]
    with ScriptedServer(tmp_path_factory.mktemp("narrow"), *flags) as server:
        yield server.wait_ready()


@pytest.mark.parametrize("value", [-2, 2**31, 10**30, 0.5, 1.0, "1", True, [], {}])
def test_a_bad_interval_is_refused_with_its_range(scripted, value):
    body = {"prompt": "The", "stream": True, "sse_ping_interval": value}
    status, reply = scripted.request(COMPLETIONS, body)
    assert (status, reply["error"]["param"]) == (400, "sse_ping_interval")
    assert "-1 to 2147483647" in reply["error"]["message"]


def test_pings_flow_in_the_queue_and_while_text_is_held_back(narrow):
    narrow.say(" cat", 0.05)
    with ExitStack() as others, ExitStack() as first:

        def start(path, stack=others, **fields):
            connection = stack.enter_context(narrow.connect(path, fields | {"stream": True}))
            return stack.enter_context(connection.getresponse())

        held = start(COMPLETIONS, first, prompt="The", max_tokens=4000, stop=" cat" * 250)
        off = [start(CHAT, messages=HELLO, max_tokens=0, sse_ping_interval=n) for n in (-1, 0)]
        rare = start(CHAT, messages=HELLO, max_tokens=0, sse_ping_interval=2**31 - 1)
        queued = start(CHAT, messages=HELLO, max_tokens=1, sse_ping_interval=None)
        assert held.read(3) == b":\n\n"
        assert queued.read(6) == b":\n\n:\n\n"
        assert narrow.request("/v1/stats")[1]["sequences"]["waiting"] == 4
        first.close()
        for response in (*off, rare):
            assert response.read().startswith(b"data: ")
        assert next(frames(queued))["choices"][0]["delta"]["role"] == "assistant"


def test_only_silence_brings_a_ping(monkeypatch):
    """On a clock that moves by whole ticks."""
    ticks, sent, pinger = [0], [], streaming.Pinger()

    async def sleep(_):
        ticks[0] += 1
        await reading.write(b"data" if ticks[0] in (9, 18) else b"")
        if ticks[0] == 45:
            pinger.remove(reading), pinger.remove(stalled)

    async def write(data):
        sent.append((data, ticks[0]))

    def stream(num_unread):
        transport = SimpleNamespace(get_write_buffer_size=lambda: num_unread, is_closing=bool)
        stream = streaming.EventStream(SimpleNamespace(transport=transport), ping_interval=10)
        stream.response = SimpleNamespace(write=write)
        return stream

    async def run():
        pinger.add(reading), pinger.add(stalled)
        await pinger._task

    monkeypatch.setattr(streaming, "time", SimpleNamespace(monotonic=lambda: ticks[0]))
    monkeypatch.setattr(asyncio, "sleep", sleep)
    reading, stalled = stream(0), stream(100)
    asyncio.run(run())
    assert sent == [(b"data", 9), (b"data", 18), (b":\n\n", 28), (b":\n\n", 38)]


def test_progress_runs_from_the_cache_to_the_whole_prompt(narrow):
    narrow.say(" cat</s>")
    narrow.complete([290] * 100, max_tokens=0)
    body = {"prompt": [290] * 700, "return_progress": True, "n": 2}
    chunks = narrow.stream(COMPLETIONS, body)
    progress = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    processed = [each["processed"] for each in progress]
    assert {(each["total"], each["cache"]) for each in progress} == {(700, 100)}
    assert (processed[0], processed[-1], progress[0]["time_ms"]) == (100, 700, 0)
    assert len(processed) > 3
    assert processed == sorted(set(processed))
    assert [chunk["choices"][0]["text"] for chunk in chunks[: len(progress)]] == [""] * len(
        progress
    )
    assert "prompt_progress" not in narrow.post(COMPLETIONS, body)


def test_the_sdk_reads_a_stream_with_pings_and_progress(narrow):
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{narrow.port}/v1", api_key="unused")
    extra_body = {"return_progress": True, "timings_per_token": True}
    body = {"model": "any", "messages": HELLO, "extra_body": extra_body}
    narrow.say(" cat sat</s>")
    chunks = list(client.chat.completions.create(**body, stream=True))
    assert [bool(chunk.choices) for chunk in chunks[:3]] == [False, False, True]
    assert chunks[1].prompt_progress["processed"] == chunks[1].prompt_progress["total"]

    narrow.say(" cat", 1.2)
    options = {"include_usage": True}
    with client.chat.completions.stream(**body, max_tokens=1, stream_options=options) as stream:
        completion = stream.until_done().current_completion_snapshot
    message = completion.choices[0].message
    assert (message.role, message.content) == ("assistant", " cat")
    assert completion.usage.completion_tokens == 1

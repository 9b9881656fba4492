import random
from itertools import pairwise

import pytest

from stoker.scripts.client.chunks import ReplyReader
from stoker.scripts.client.errors import RequestError
from stoker.scripts.client.exchange import Exchange
from tests.scripts.mock_server import DONE, delta, finish, frame, usage


def read(*reads):
    """The first read comes at second 1, the next at second 2, and so on."""
    exchange = Exchange(due=0.0, ended=len(reads))
    reader = ReplyReader(exchange)
    for second, received in enumerate(reads, 1):
        reader.feed(received, second)
    return exchange, reader.finish(len(reads))


def test_pings_and_chunks_without_text_are_not_tokens():
    opening = b":\n\n", delta(role="assistant", content=None), delta(content="")
    tail = finish() + usage(7, 3, cached=4) + DONE
    tokens = delta(content="a"), b": ping\n\n", delta(content="b"), delta(content="c") + tail
    exchange, answer = read(*opening, *tokens)
    assert (exchange.ttft, exchange.gaps, exchange.tpot, answer) == (4, [2, 1], 1.5, "abc")
    assert (exchange.prompt_tokens, exchange.cached_tokens, exchange.output_tokens) == (7, 4, 3)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_any_line_end_is_read_wherever_the_reads_are_cut(line_end):
    two_lines = b'event: message\ndata:{"choices":\ndata: [{"text": "b"}]}\n\n'
    whole = b"\xef\xbb\xbf" + delta(content="é\u2028") + b":\n\n" + two_lines + finish() + DONE
    whole = whole.replace(b"\n", line_end)
    rng = random.Random(0)
    for _ in range(50):
        cuts = [0, *sorted(rng.sample(range(1, len(whole)), 60)), len(whole)]
        assert read(*[whole[a:b] for a, b in pairwise(cuts)])[1] == "é\u2028b"


@pytest.mark.parametrize(
    "output",
    [
        {"reasoning_content": "hm"},
        {"reasoning": "hm"},
        {"tool_calls": [{"function": {"name": "f"}}]},
    ],
)
def test_other_output_is_timed_but_is_not_the_answer(output):
    exchange, answer = read(delta(**output), delta(content="a") + finish() + DONE)
    assert (exchange.ttft, exchange.output_tokens, answer) == (1, 2, "a")


def test_tokens_that_come_together_share_their_time():
    three = delta(content=" a b c")
    exchange, _ = read(three, three, three + finish() + usage(5, 9) + DONE)
    assert (exchange.gaps, exchange.tpot) == ([1, 1], pytest.approx(1 / 3))


def test_running_usage_says_how_many_tokens_came_first():
    def chunk(count):
        counts = {"prompt_tokens": 5, "completion_tokens": count}
        return frame({"choices": [{"text": "x"}], "usage": counts})

    assert read(chunk(4), chunk(8) + DONE)[0].tpot == 0.25


def test_tokens_without_text_take_time_until_the_finish():
    exchange, _ = read(delta(content="a"), delta(content="b"), finish(), usage(5, 3) + DONE)
    assert (exchange.tpot, exchange.latency) == (1, 4)


def test_a_reply_in_one_chunk_has_no_pace():
    exchange, _ = read(delta(content="abcdef"), finish() + usage(5, 6) + DONE)
    assert (exchange.tpot, exchange.gaps) == (None, [])


def test_an_empty_reply_is_timed_at_its_finish():
    assert read(delta(role="assistant"), finish("stop"), usage(5, 1) + DONE)[0].ttft == 2


def test_without_final_usage_tokens_are_estimated():
    exchange, _ = read(usage(5, 0), delta(content="a"), delta(content=" b c"), finish().rstrip())
    assert (exchange.output_tokens, exchange.has_usage) == (3, False)


@pytest.mark.parametrize(
    ("tail", "cause", "detail"),
    [
        (b"", "cut stream", "no finish reason"),
        (b'data: {"choi', "cut stream", "middle of an event"),
        (frame({"error": {"message": "out of\nmemory"}}) + DONE, "error in stream", "of memory"),
        (frame({"object": "error", "message": "busy"}), "error in stream", "busy"),
        (b"event: error\ndata: busy\n\n", "error in stream", "busy"),
        (b'error: {"message": "busy"}\n\n', "error in stream", "busy"),
        (finish("abort") + DONE, "error in stream", "abort"),
        (b"data: {oops}\n\n", "malformed stream", "JSON"),
        (b'data: {"choices": [{"text": "\xff"}]}\n\n', "malformed stream", ""),
    ],
)
def test_a_bad_ending_is_a_failure_with_its_cause(tail, cause, detail):
    with pytest.raises(RequestError) as caught:
        read(delta(content="a"), tail)
    assert caught.value.cause == cause
    assert detail in caught.value.detail

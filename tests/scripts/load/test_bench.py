import asyncio
import json
import socket
import statistics
from html.parser import HTMLParser
from itertools import pairwise

import pytest
from aiohttp import web

from tests.scripts.mock_server import DONE, delta, finish, prompt_of, stream

FIRST_MEASURED = 3  # after the two probes


def trace(tmp_path, *lines):
    path = tmp_path / "trace.jsonl"
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@pytest.mark.parametrize("endpoint", ["chat", "completions"])
def test_prompts_have_the_wanted_length_by_the_servers_count(bench, mock, endpoint):
    [level] = bench(f"--endpoint {endpoint} --prompt-tokens 100 --requests 5")
    assert [each["prompt_tokens"] for each in level["requests"]] == [100] * 5
    assert (level["client"]["output_tokens"], level["server"]) == (15, None)
    assert (mock.bodies[0]["model"], mock.bodies[0]["ignore_eos"]) == ("mock", True)


def test_levels_have_the_same_lengths_but_never_the_same_start(bench, mock):
    def prompts(flags):
        bench(f"--prompt-tokens 30-90 --concurrency 1,1 --requests 6 {flags}")
        return [prompt_of(body).split() for body in mock.bodies]

    seeded = prompts("--seed 5")
    assert [len(each) for each in seeded[:6]] == [len(each) for each in seeded[6:]]
    assert len({tuple(each[:3]) for each in seeded}) == 12
    assert prompts("--seed 5") == seeded
    assert prompts("") != prompts("")


def test_prefixes_are_shared_within_a_level_only(bench, mock):
    flags = "--scenario shared-prefix --prefixes 2 --prefix-tokens 60 --prompt-tokens 20"
    levels = bench(f"{flags} --concurrency 1,2 --requests 6")
    prefixes = [body["messages"][0]["content"] for body in mock.bodies]
    assert [len(set(each)) for each in (prefixes[:6], prefixes[6:], prefixes)] == [2, 2, 4]
    assert levels[0]["client"]["prompt_tokens"] == 6 * 80


def test_a_later_turn_carries_the_answers_and_waits_its_think_time(bench, mock):
    [level] = bench("--scenario multi-turn --turns 3 --requests 4 --think-time 0.05")
    chats = [body["messages"] for body in mock.bodies]
    assert [len(each) for each in chats] == [1, 3, 5, 1]
    assert chats[2][:4] == [*chats[1], {"role": "assistant", "content": " cat cat cat"}]
    first, second, *_ = level["requests"]
    assert second["due_seconds"] == pytest.approx(
        first["due_seconds"] + first["latency_ms"] / 1000 + 0.05
    )


def test_eight_agents_share_one_prefix_and_the_share_that_is_reused_is_told(bench, tool, mock):
    [level] = bench("--scenario agents --prefix-tokens 900 --prompt-tokens 20")
    assert (level["load"]["value"], level["completed"]) == (8, 96)
    assert len({json.dumps([body["tools"], body["messages"][0]]) for body in mock.bodies}) == 1
    assert len({body["messages"][1]["content"] for body in mock.bodies}) == 8
    assert level["cached_share"] == 3 * 96 / level["client"]["prompt_tokens"]
    mock.cached_tokens = 25
    assert "25.0% of prompt tokens" in tool("bench", "--prompt-tokens 100 --requests 1")[1]


@pytest.mark.parametrize("field", ["reasoning_content", "content"])
def test_an_agent_calls_tools_whatever_the_model_says_and_later_drops_reasoning(bench, mock, field):
    mock.from_request(FIRST_MEASURED, lambda http, _: stream(http, delta(**{field: "zz"}), DONE))
    bench("--scenario agents --concurrency 1 --turns 2 --tool-calls 2 --requests 6")
    chats = [body["messages"] for body in mock.bodies]
    turn = ["user", "assistant", "tool", "assistant", "tool"]
    assert [each["role"] for each in chats[-1]] == ["system", *turn, "assistant", *turn]
    asking, result = chats[1][-2:]
    [call] = asking["tool_calls"]
    assert (asking[field], call["id"]) == ("zz", result["tool_call_id"])
    assert call["function"]["name"] in {t["function"]["name"] for t in mock.bodies[0]["tools"]}
    counts = [sum("reasoning_content" in each for each in chat) for chat in chats]
    assert counts == ([0, 1, 2] * 2 if field == "reasoning_content" else [0] * 6)
    answer = chats[3][-2]["content"]
    assert answer
    assert (answer == "zz") == (field == "content")


@pytest.mark.parametrize("load", ["--concurrency 150", "--rate 2000"])
def test_all_requests_can_be_open_at_once(bench, mock, load):
    barrier = asyncio.Barrier(150)

    async def wait_for_all(request, body):
        await barrier.wait()
        return await mock.answer(request, body)

    mock.from_request(FIRST_MEASURED, wait_for_all)
    assert bench(f"{load} --requests 150 --timeout 60")[0]["completed"] == 150


def test_poisson_arrivals_are_due_at_their_rate_whatever_the_server_does(bench):
    [level] = bench("--rate 100000 --duration 0.004 --seed 1 --prompt-tokens 20")
    due = [each["due_seconds"] for each in level["requests"]]
    gaps = [later - earlier for earlier, later in pairwise(due)]
    assert max(due) < 0.004
    assert statistics.mean(gaps) == pytest.approx(1e-5, rel=0.2)
    assert statistics.stdev(gaps) == pytest.approx(1e-5, rel=0.2)


def test_a_trace_is_replayed_in_order_of_time(bench, mock, tmp_path):
    messages = [{"role": "user", "content": "b", "name": "kept"}]
    path = trace(
        tmp_path,
        {"timestamp": 1000.2, "prompt_tokens": 50},
        {"timestamp": 1000, "prompt": "a", "output_tokens": 2.0},
        {"timestamp": 1000.1, "messages": messages, "max_tokens": 4},
    )
    [level] = bench("--speed 2 --trace", path)
    assert [each["due_seconds"] for each in level["requests"]] == pytest.approx([0, 0.05, 0.1])
    counts = [(each["prompt_tokens"], each["output_tokens"]) for each in level["requests"]]
    assert counts == [(12, 2), (12, 4), (50, 3)]
    assert messages in [body["messages"] for body in mock.bodies]


def test_a_swept_trace_starts_differently_at_each_level(bench, mock, tmp_path):
    bench("--concurrency 1,2 --trace", trace(tmp_path, {"prompt": "a"}, {"prompt": "b"}))
    tags, prompts = zip(*(prompt_of(body).split("\n") for body in mock.bodies), strict=True)
    assert tags[0] == tags[1] != tags[2] == tags[3]
    assert sorted(prompts) == ["a", "a", "b", "b"]


def test_failures_are_counted_by_cause(bench, mock):
    async def misbehave(request, body):
        match len(mock.bodies) - FIRST_MEASURED:
            case 0 | 1:
                return web.json_response({"error": {"message": "bad key sk-1"}}, status=429)
            case 2:
                response = await stream(request, delta(content="a"))
                request.transport.close()
                return response
            case 3:
                return web.json_response({"choices": []})
            case 4:
                raise web.HTTPTemporaryRedirect(f"{mock.url}/v1/chat/completions")
            case 5:
                return await stream(request, DONE)
        return await mock.answer(request, body)

    mock.from_request(FIRST_MEASURED, misbehave)
    [level] = bench("--requests 7 --api-key sk-1", status=1)
    causes = {each["cause"]: each["count"] for each in level["failures"]}
    once = dict.fromkeys(["cut stream", "not a stream", "HTTP 307", "empty stream"], 1)
    assert (causes, level["completed"]) == ({"HTTP 429": 2} | once, 1)
    assert level["failures"][0]["example"] == "bad key ***"


def test_a_request_that_hangs_times_out(tool, mock):
    mock.behave = lambda *_: asyncio.Event().wait()
    status, _, errors = tool("bench", "--timeout 0.05")
    assert status == 1
    assert errors.endswith("a trial request failed: timeout: no complete reply in 0.05 s\n")


def test_a_kept_connection_that_the_server_has_closed_is_no_failure(bench, mock):
    used = set()

    async def one_request_a_connection(request, body):
        if len(mock.bodies) >= FIRST_MEASURED and request.transport in used:
            request.transport.close()
            return web.Response()
        used.add(request.transport)
        return await mock.answer(request, body)

    mock.behave = one_request_a_connection
    assert bench("--requests 4")[0]["completed"] == 4
    assert len(mock.bodies) > 4


def test_a_server_without_usage_is_estimated_and_flagged(bench, mock):
    mock.behave = lambda request, _: stream(request, delta(content="a") * 3, finish(), DONE)
    [level] = bench("--requests 1 --prompt-tokens 40")
    assert (level["client"]["prompt_tokens"], level["client"]["output_tokens"]) == (40, 3)
    assert level["tokens_are_estimated"]


def test_a_cache_that_was_warm_already_is_pointed_out(bench, mock):
    assert "in the cache" not in str(bench("--requests 1")[0]["warnings"])
    mock.cached_tokens = 200
    assert "200 tokens in the cache" in str(bench("--requests 1")[0]["warnings"])


def test_the_servers_account_is_the_difference_of_two_polls(bench, mock):
    each_adds = {
        "completed": 1,
        "prompt_tokens_total": 20,
        "cached_prompt_tokens_total": 5,
        "completion_tokens_total": 3,
        "prefill_seconds_total": 0.5,
        "queue_seconds_total": 0.125,
        "decode_seconds_total": 0.25,
        "decode_tokens_total": 2,
    }
    mock.stats = lambda: {
        "instance_id": "a",
        "requests": {name: value * len(mock.bodies) for name, value in each_adds.items()},
    }
    assert bench("--requests 4")[0]["server"] == {
        "requests": 4,
        "prompt_tokens": 80,
        "cached_tokens": 20,
        "output_tokens": 12,
        "mean_ttft_ms": 500,
        "mean_queue_ms": 125,
        "decode_tokens_per_second": 8,
    }
    each_adds["completed"] = 2
    assert "other traffic" in str(bench("--requests 4")[0]["warnings"])
    mock.stats = lambda: {"requests": "of some other server"}
    assert bench("--requests 1")[0]["server"] is None


def test_the_key_comes_only_from_where_the_user_says(bench, mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-2")
    bench("--requests 1")
    assert mock.authorizations == {None}
    bench("--requests 1 --api-key-env OPENAI_API_KEY")
    assert mock.authorizations == {None, "Bearer sk-2"}


def test_extra_fields_are_added_or_taken_out(bench, mock):
    bench("--requests 1 --no-ignore-eos --extra-body", '{"top_p": 0.5, "stream_options": null}')
    assert mock.bodies[0].keys() == {"model", "messages", "max_tokens", "stream", "top_p"}


def test_the_report_stands_alone_and_keeps_text_as_text(tool, mock, tmp_path):
    mock.model = "</title><b>[red]x\x1b[2J"
    _, output, _ = tool("bench", "--rate 500,900 --requests 3 --html", tmp_path / "report.html")
    tags, attributes, texts = [], set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.append(tag), attributes.update(dict(pairs)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report.html").read_text())
    shown = "</title><b>[red]x\\x1b[2J"
    assert shown in texts
    assert shown in output
    assert (tags.count("svg"), tags.count("circle")) == (4, 16)
    assert "script" not in tags
    assert not attributes & {"src", "href"}


def test_a_dead_url_is_one_line(tool):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        line = f"stoker: error: cannot reach {url}: connection refused\n"
        assert tool("bench", f"--url {url}/") == tool("parallel", f"--url {url}") == (1, "", line)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--json no/such/folder.json", "cannot write --json"),
        ("--html .", "Is a directory"),
        ("--json a --html ./a", "would overwrite the file of --json"),
        ("--trace trace.jsonl --json trace.jsonl", "would overwrite the input"),
        ("--trace trace.jsonl --turns 2", "cannot be combined with --trace"),
        ("--trace trace.jsonl --requests 2", "has 1"),
        ("--trace trace.jsonl --speed 2", "with timestamps"),
        ("--tool-calls 1", "needs --scenario agents"),
        ("--scenario agents --endpoint completions", "needs --endpoint chat"),
        ("--prefix-tokens 9", "needs --scenario shared-prefix"),
        ("--rate 1 --concurrency 1", "not allowed with"),
        ("--rate nan", "not a number"),
        ("--prompt-tokens 9-3", "lower end first"),
        ("--goodput speed=1", "the names are"),
        ('--extra-body {"stream":false}', "cannot set"),
        ("--api-key é", "cannot go in a header"),
    ],
)
def test_bad_flags_are_refused_before_any_request(
    tool, mock, tmp_path, monkeypatch, flags, problem
):
    monkeypatch.chdir(trace(tmp_path, {"prompt": "a"}).parent)
    status, _, errors = tool("bench", flags)
    assert (bool(status), mock.bodies) == (True, [])
    assert problem in errors

"""Each limit holds on every API: what is just within it is served, and one more is refused."""

import gzip
import json
from contextlib import ExitStack

import pytest

from stoker.frontend import limits
from stoker.ipc.sequences import Abort
from tests.support.apis import (
    CHAT,
    COMPLETIONS,
    HELLO,
    MESSAGES,
    NATIVE,
    REQUESTS,
    RESPONSES,
    error_type,
)
from tests.support.scripted import ScriptedServer
from tests.support.server import wait_until


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def tools(path, count):
    functions = [{"name": f"f{i}", "input_schema": {}} for i in range(count)]
    wrapped = {CHAT: lambda f: {"function": f}, RESPONSES: lambda f: f | {"type": "function"}}
    return list(map(wrapped.get(path, dict), functions))


COUNTS = [
    *((path, "stop", limits.MAX_STOP_STRINGS, lambda n: ["x"] * n) for path in REQUESTS),
    *((path, "stop", limits.MAX_STOP_CHARACTERS, lambda n: ["x" * n]) for path in REQUESTS),
    (MESSAGES, "stop_sequences", limits.MAX_STOP_STRINGS, lambda n: ["x"] * n),
    (CHAT, "stop_token_ids", limits.MAX_STOP_TOKENS, lambda n: [9] * n),
    *((path, "n", limits.MAX_N, int) for path in (CHAT, COMPLETIONS, NATIVE)),
    (NATIVE, "n_cmpl", limits.MAX_N, int),
    (COMPLETIONS, "prompt", limits.MAX_CHOICES, lambda n: [[9]] * n),
]
# At these limits a chat is too long for the model, which shows that the count was accepted.
COUNTS_OF_CHATS = [
    *((path, "messages", limits.MAX_MESSAGES, lambda n: HELLO * n) for path in (CHAT, MESSAGES)),
    (RESPONSES, "input", limits.MAX_MESSAGES, lambda n: HELLO * n),
    *(
        (path, "tools", limits.MAX_TOOLS, lambda n, path=path: tools(path, n))
        for path in (CHAT, MESSAGES, RESPONSES)
    ),
]


def refusal(server, path, fields):
    status, reply = server.request(path, REQUESTS[path] | fields)
    assert status == 400, reply
    return reply["error"]["message"]


@pytest.mark.parametrize(("path", "field", "most", "make"), COUNTS)
def test_counts(scripted, path, field, most, make):
    scripted.post(path, REQUESTS[path] | {field: make(most)})
    message = refusal(scripted, path, {field: make(most + 1)})
    assert field in message
    assert str(most) in message


@pytest.mark.parametrize(("path", "field", "most", "make"), COUNTS_OF_CHATS)
def test_counts_of_chats(scripted, path, field, most, make):
    assert " tokens" in refusal(scripted, path, {field: make(most)})
    message = refusal(scripted, path, {field: make(most + 1)})
    assert f"'{field}'" in message
    assert str(most) in message


def test_tools_are_counted_where_nothing_is_generated(scripted):
    body = {"messages": HELLO, "tools": tools(CHAT, limits.MAX_TOOLS + 1), "name": "a"}
    for path in ("/apply-template", "/v1/prompts"):
        status, reply = scripted.request(path, body)
        assert (status, str(limits.MAX_TOOLS) in reply["error"]["message"]) == (400, True)


def test_a_namespaces_name_is_refused_before_it_is_copied_for_each_tool(scripted):
    namespace = {"type": "namespace", "name": "a" * 129, "tools": tools(RESPONSES, 2)}
    assert "'tools[0].name'" in refusal(scripted, RESPONSES, {"tools": [namespace]})


def test_prompts_count_with_their_choices(scripted):
    for path in (COMPLETIONS, NATIVE):
        fields = {"prompt": ["a"] * (limits.MAX_CHOICES // 2 + 1), "n": 2}
        assert str(limits.MAX_CHOICES) in refusal(scripted, path, fields)
    fields = {"prompt": [9] * (limits.MAX_PROMPT_TOKENS // limits.MAX_N + 1), "n": limits.MAX_N}
    assert str(limits.MAX_PROMPT_TOKENS) in refusal(scripted, COMPLETIONS, fields)


@pytest.mark.parametrize("path", REQUESTS)
def test_nesting(scripted, path):
    brackets = '\\"[{' * 1000
    scripted.post(path, REQUESTS[path] | {"x": nested(limits.MAX_JSON_DEPTH - 1), "y": brackets})
    assert "nested over 128" in refusal(scripted, path, {"x": nested(limits.MAX_JSON_DEPTH)})


def test_the_deepest_json_that_is_let_in_can_be_rendered(thinker):
    function = {"name": "f", "parameters": {"x": nested(limits.MAX_JSON_DEPTH - 5)}}
    body = {"messages": HELLO, "tools": [{"function": function}]}
    assert "[" * (limits.MAX_JSON_DEPTH - 5) in thinker.post("/apply-template", body)["prompt"]


@pytest.mark.parametrize(
    ("item", "most"), [(b"0,", limits.MAX_JSON_VALUES), (b"[],", limits.MAX_JSON_NODES)]
)
def test_too_many_values_are_refused_before_the_body_has_ended(scripted, item, most):
    head = b'{"prompt":[' + item * most
    status, reply = scripted.request(COMPLETIONS, head, headers={"Content-Length": len(head) + 9})
    assert status == 413
    assert str(most) in reply["error"]["message"]


@pytest.mark.parametrize("path", REQUESTS)
def test_a_body_that_says_it_is_too_large_is_refused_unread(scripted, path):
    status, reply = scripted.request(path, b"", headers={"Content-Length": 2**40})
    assert status == 413
    assert error_type(path, status, reply) in ("request_too_large", "invalid_request_error")


def test_the_size_of_a_body_is_that_after_decompression(scripted):
    def status(size):
        data = gzip.compress(json.dumps(REQUESTS[CHAT]).encode().ljust(size), 1)
        return scripted.request(CHAT, data, headers={"Content-Encoding": "gzip"})[0]

    assert (status(limits.MAX_BODY_BYTES), status(limits.MAX_BODY_BYTES + 1)) == (200, 413)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    flags = ["--max-running-requests", 4, "--max-queued-requests", 2]
    with ScriptedServer(tmp_path_factory.mktemp("narrow"), *flags) as server:
        yield server.wait_ready()


@pytest.mark.parametrize(("n", "num_taken"), [(1, 6), (4, 3)])
def test_a_full_queue_answers_429_on_every_api_until_there_is_room(narrow, n, num_taken):
    narrow.say(" cat", seconds_a_step=0.05)
    body = {"prompt": "The", "max_tokens": 500, "n": n, "stream": True}

    def sequences():
        return narrow.request("/v1/stats")[1]["sequences"]

    with ExitStack() as stack:
        for count in range(1, num_taken + 1):
            response = stack.enter_context(narrow.connect(COMPLETIONS, body)).getresponse()
            assert stack.enter_context(response).status == 200
            wait_until(lambda c=count: sequences()["running"] + sequences()["waiting"] == c * n)
        num_received = len(narrow.received())
        for path, request in REQUESTS.items():
            with narrow.connect(path, request | {"stream": True}) as connection:
                response = connection.getresponse()
                assert (response.status, response.getheader("Retry-After")) == (429, "1")
                assert error_type(path, 429, json.load(response)) == "rate_limit_error"
        assert len(narrow.received()) == num_received
        assert narrow.request("/health")[0] == 200
        assert narrow.post("/tokenize", {"content": "The"})["tokens"]
        num_aborts = len(narrow.received(Abort))
    wait_until(lambda: len(narrow.received(Abort)) == num_aborts + num_taken)
    wait_until(lambda: not sequences()["waiting"] + sequences()["running"])
    narrow.say(" cat</s>")
    assert narrow.complete("The")["choices"][0]["text"] == " cat"

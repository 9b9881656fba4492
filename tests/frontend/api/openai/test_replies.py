"""The shape of replies: choices, usage and logprobs."""

import pytest

from stoker.engine.step import NO_TOKEN
from tests.support.server import frames, text_of
from tests.support.tiny_tokenizer import tokens_of

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hi"}]


def test_any_model_name_is_served_under_the_servers_own(scripted):
    (listed,) = scripted.request("/v1/models")[1]["data"]
    assert listed["id"] == 'the "model"'
    assert scripted.request("/v1/models/some/other") == (200, listed)
    assert scripted.chat(HELLO, model="gpt-4")["model"] == listed["id"]
    chunks = scripted.stream("/chat/completions", {"messages": HELLO})
    assert {chunk["model"] for chunk in chunks} == {listed["id"]}


def test_a_chat_stream_is_role_then_text_then_finish(scripted):
    scripted.say(" cat sat</s>")
    chunks = scripted.stream(CHAT, {"messages": HELLO})
    assert [(c["choices"][0]["delta"], c["choices"][0]["finish_reason"]) for c in chunks] == [
        ({"role": "assistant", "content": ""}, None),
        ({"content": " cat"}, None),
        ({"content": " sat"}, None),
        ({}, "stop"),
    ]
    assert len({(chunk["id"], chunk["object"]) for chunk in chunks}) == 1
    assert not any("usage" in chunk for chunk in chunks)


@pytest.mark.parametrize(
    ("path", "body"), [(CHAT, {"messages": HELLO}), ("/v1/completions", {"prompt": "The"})]
)
def test_usage_is_one_chunk_without_choices_at_the_end(scripted, path, body):
    scripted.post(path, body)
    *chunks, last = scripted.stream(path, body | {"stream_options": {"include_usage": True}})
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in chunks)
    assert last["choices"] == []
    assert last["usage"] == scripted.post(path, body)["usage"]


def test_running_usage_counts_up_with_the_chunks(scripted):
    scripted.say(" cat")
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = scripted.stream(CHAT, {"messages": HELLO, "max_tokens": 3, "stream_options": options})
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [0, 1, 2, 3, 3, 3]


def test_a_repeated_prompt_changes_only_the_cached_count(scripted):
    cold, warm = (scripted.complete([299] * 40)["usage"] for _ in range(2))
    assert cold.pop("prompt_tokens_details") == {"cached_tokens": 0}
    assert warm.pop("prompt_tokens_details") == {"cached_tokens": 39}
    counts = {"prompt_tokens": 40, "completion_tokens": 2, "total_tokens": 42}
    assert cold == warm == counts | {"completion_tokens_details": {"reasoning_tokens": 0}}


def test_choices_are_numbered_by_prompt_then_sample(scripted):
    body = {"prompt": ["The", tokens_of(" red blue")], "n": 2, "echo": True}
    expected = ["The cat", "The cat", "red blue cat", "red blue cat"]
    reply = scripted.post("/v1/completions", body)
    assert [(c["index"], c["text"]) for c in reply["choices"]] == list(enumerate(expected))
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (4, 8)
    streamed = [""] * 4
    for chunk in scripted.stream("/v1/completions", body):
        streamed[chunk["choices"][0]["index"]] += text_of(chunk["choices"][0])
    assert streamed == expected


def test_chat_logprobs_are_finite_and_keep_leading_spaces(scripted):
    scripted.say(" caté")
    body = {"messages": HELLO, "max_tokens": 3, "logprobs": True, "top_logprobs": 5}
    entries = scripted.post(CHAT, body)["choices"][0]["logprobs"]["content"]
    assert [entry["token"] for entry in entries] == [" cat", "bytes:\\xc3", "bytes:\\xa9"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == " caté"
    top = {other["token"]: other["logprob"] for other in entries[0]["top_logprobs"]}
    assert top == {" cat": -0.5, " red": -1, " blue": -2, " moon": -3, " The": -9999}
    streamed = [chunk["choices"][0]["logprobs"] for chunk in scripted.stream(CHAT, body)]
    assert [entry for each in streamed if each for entry in each["content"]] == entries


def test_echo_gives_an_entry_for_every_token_with_its_offset(scripted):
    scripted.say(" sat</s>")
    (choice,) = scripted.complete("The cat", echo=True, logprobs=0)["choices"]
    assert choice["text"] == "The cat sat"
    assert choice["logprobs"] == {
        "tokens": ["<s>", " The", " cat", " sat", "</s>"],
        "token_logprobs": [None, -0.5, -0.5, -0.5, -0.5],
        "top_logprobs": [None, {" The": -0.5}, {" cat": -0.5}, {" sat": -0.5}, {"</s>": -0.5}],
        "text_offset": [0, 0, 3, 7, 11],
    }


def test_a_prompt_can_be_scored_without_generating(scripted):
    (choice,) = scripted.complete([300], echo=True, logprobs=1, max_tokens=0)["choices"]
    assert choice["logprobs"]["token_logprobs"] == [None]


def test_a_failed_generation_is_an_error_in_either_form(scripted):
    scripted.say([*tokens_of(" cat"), NO_TOKEN])
    status, reply = scripted.request("/v1/completions", {"prompt": "The"})
    assert (status, reply["error"]["type"]) == (500, "server_error")
    with scripted.connect("/v1/completions", {"prompt": "The", "stream": True}) as connection:
        text, error = frames(connection.getresponse())
    assert (text["choices"][0]["text"], error) == (" cat", reply)

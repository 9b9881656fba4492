"""A hybrid and a windowed model reuse what a Llama would, through real processes."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker.workers.tokens.encoder import common_length
from tests.support.agent_chats import TEMPLATE, said
from tests.support.checkpoints import write_checkpoint
from tests.support.server import Server, wait_until
from tests.support.tiny_tokenizer import tokens_of, write_tokenizer

EXACT = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "logprobs": True}
FUNCTION = {"name": "find", "description": " cat" * 200, "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
SYSTEM = said("system", "Rules:" + " red blue" * 60)
SALTS = map(str, itertools.count())


def long(role, first_letter, **fields):
    """Longer than the window, and unlike any other from its first token."""
    return said(role, first_letter + " moon cat" * 45, **fields)


def step(letter, reasoning):
    asking = said("assistant", "", tool_calls=[CALL], reasoning_content=reasoning)
    return [asking, long("tool", letter, tool_call_id="1")]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


class Client:
    """It has a cache of its own, and knows how much of a prompt it has sent before."""

    def __init__(self, server):
        self.server, self.salt, self._sent = server, {"cache_salt": next(SALTS)}, [[]]

    def tokens(self, messages, **fields):
        text = self.server.post("/apply-template", {"messages": messages, **fields})["prompt"]
        return self.server.post("/tokenize", {"content": text})["tokens"]

    def missed(self, messages, **fields):
        """The tokens that were sent before, but computed again. The reply must be a cold one's."""
        tokens = self.tokens(messages, **fields)
        shared = max(common_length(tokens[:-1], each) for each in self._sent)
        self._sent.append(tokens)
        reply = self.server.chat(messages, **EXACT, **self.salt, **fields)
        cold = self.server.chat(messages, **EXACT, **fields, cache_prompt=False)
        assert (reply["choices"], reply["usage"]["prompt_tokens"]) == (cold["choices"], len(tokens))
        return shared - cached(reply)


@pytest.fixture(scope="module", params=["qwen3_5_text", "gemma3_text"])
def server(request, tmp_path_factory):
    folder = write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("model"), request.param))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    flags = "--device", "cpu", "--num-tokens", 32768, "--max-running-requests", 16
    with Server("-m", folder, *flags) as server:
        yield server.wait_ready()


@pytest.fixture
def client(server):
    return Client(server)


def snapshots(server):
    return server.request("/v1/stats")[1]["snapshots"]


@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
def test_the_second_request_reuses_the_whole_system_prompt(client, tools):
    assert [client.missed([SYSTEM, long("user", x)], tools=tools) for x in "AB"] == [0, 0]


def test_the_second_request_reuses_the_tools_under_another_system_text(client):
    chats = [[long("system", letter), long("user", "Q")] for letter in "AB"]
    assert [client.missed(chat, tools=TOOLS) for chat in chats] == [0, 0]


def test_sixteen_cold_requests_compute_their_system_prompt_once(client, server):
    chats = [[SYSTEM, said("user", f"{letter} cat")] for letter in "ABCDEFGHIJKLMNOP"]
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda chat: server.chat(chat, **EXACT, **client.salt), chats))
    shared = common_length(*map(client.tokens, chats[:2]))
    assert sorted(map(cached, replies)) == [0] + [shared] * 15
    alone = [server.chat(chat, **EXACT, cache_prompt=False) for chat in chats]
    assert [reply["choices"] for reply in replies] == [reply["choices"] for reply in alone]


def test_each_turn_and_each_edit_reuses_the_conversation_although_reasoning_is_dropped(client):
    chat = [SYSTEM]
    for question, edit in ("AB", "CD", "EF"):
        assert client.missed([*chat, long("user", question)]) == 0
        assert client.missed([*chat, long("user", edit)]) == 0
        chat += [long("user", edit), said("assistant", "Yes.", reasoning_content="Well.")]


def test_the_turn_after_a_long_tool_loop_resumes_from_its_question(client):
    chat = [SYSTEM, long("user", "A")]
    assert client.missed(chat, tools=TOOLS) == 0
    opening = len(client.tokens(chat)) - len(client.tokens(chat, add_generation_prompt=False))
    for letter in "BCDE":
        chat += step(letter, "Well.")
        assert client.missed(chat, tools=TOOLS) < opening
    assert client.missed([*chat, said("assistant", "Yes."), long("user", "F")], tools=TOOLS) == 0


def test_a_reply_that_comes_back_unchanged_is_reused_too(client, server):
    chat, (cat,) = [SYSTEM, long("user", "A")], tokens_of(" cat")
    fields = {"tools": TOOLS, "temperature": 0, "logit_bias": {cat: 100}} | client.salt
    reply = server.chat(chat, max_tokens=100, **fields)
    chat += step("B", reply["choices"][0]["message"]["reasoning_content"])
    assert cached(server.chat(chat, max_tokens=1, **fields)) >= reply["usage"]["total_tokens"] - 1


def test_a_raw_prefix_is_reused_from_the_third_request_and_the_second_is_counted(client, server):
    before = snapshots(server)["recomputed_tokens_total"]
    prompts = [[300] * 200 + [token] * 100 for token in (301, 302, 303)]
    _, second, third = (cached(server.complete(p, max_tokens=1, **client.salt)) for p in prompts)
    assert third == 200
    after = snapshots(server)
    assert after["recomputed_tokens_total"] - before == 200 - second
    assert after["enabled"]
    assert after["tokens"] > after["count"] > 0


def test_a_cache_control_breakpoint_is_reused_by_the_second_request(client, server):
    def usage(question):
        fixed = {"type": "text", "text": " moon" * 200, "cache_control": {"type": "ephemeral"}}
        body = {"messages": [said("user", [fixed, {"type": "text", "text": question * 100}])]}
        return server.post("/v1/messages", body | {"max_tokens": 1} | client.salt)["usage"]

    first, second = usage("A"), usage("B")
    assert second["cache_read_input_tokens"] >= first["cache_creation_input_tokens"] > 200


def test_the_responses_api_reuses_its_instructions(client, server):
    def usage(question):
        body = {"instructions": SYSTEM["content"], "input": question * 100, "max_output_tokens": 1}
        return server.post("/v1/responses", body | client.salt)["usage"]["input_tokens_details"]

    shared = common_length(*(client.tokens([SYSTEM, said("user", x)]) for x in "AB"))
    assert [usage(x)["cached_tokens"] for x in "AB"] == [0, shared]


@pytest.mark.slow
def test_a_request_that_is_replayed_after_a_crash_leaves_its_snapshots(client, server):
    chat, scheduler = [SYSTEM, long("user", "A")], server.workers()["scheduler"]
    scheduler.suspend()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.chat, chat, **EXACT, **client.salt)
        wait_until(lambda: server.request("/v1/stats")[1]["requests"]["active"])
        server.replace("scheduler")
        reply.result()
    other = [SYSTEM, long("user", "B")]
    shared = common_length(client.tokens(chat), client.tokens(other))
    assert cached(server.chat(other, **EXACT, **client.salt)) == shared

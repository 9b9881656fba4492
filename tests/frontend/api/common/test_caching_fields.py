"""What the fields about caching and users ask of the scheduler."""

from collections import Counter

import pytest

from stoker.frontend.client.routing import Router
from stoker.ipc.sequences import CacheOptions
from tests.support.tiny_tokenizer import tokens_of

EXPLICIT = {"prompt_cache_options": {"mode": "explicit"}}
MARKED = {"type": "text", "text": " cat sat", "prompt_cache_breakpoint": {"mode": "explicit"}}
PARTS = [{"type": "text", "text": "The"}, MARKED, {"type": "text", "text": " red"}]
WITH_BREAKPOINT = {"messages": [{"role": "user", "content": PARTS}]}
PLAIN = {"messages": [{"role": "user", "content": "hi"}]}


def sent(server, fields):
    server.post("/v1/chat/completions", PLAIN | fields)
    return server.received()[-1]


@pytest.mark.parametrize(
    ("fields", "read", "max_stored_tokens"),
    [
        ({}, True, None),
        ({"cache_prompt": False}, False, 0),
        ({"cache_prefix_tokens": 3}, True, 3),
        ({"cache_prefix_tokens": 10**30}, True, 512),
        (EXPLICIT, True, 0),
        (WITH_BREAKPOINT, True, None),
        (WITH_BREAKPOINT | EXPLICIT, True, len(tokens_of("<s><|turn|>user\nThe cat sat"))),
    ],
)
def test_a_request_chooses_what_is_kept(scripted, fields, read, max_stored_tokens):
    expected = CacheOptions(read=read, max_stored_tokens=max_stored_tokens)
    assert sent(scripted, fields).cache == expected


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"cache_prompt": False, "cache_prefix_tokens": 3}, "cache_prompt"),
        ({"cache_prompt": False} | WITH_BREAKPOINT, "cache_prompt"),
        ({"cache_prefix_tokens": 3} | EXPLICIT, "cache_prefix_tokens"),
    ],
)
def test_a_contradiction_names_the_field(scripted, fields, param):
    status, reply = scripted.request("/v1/chat/completions", PLAIN | fields)
    assert (status, reply["error"]["param"]) == (400, param)


def test_a_user_is_named_by_the_first_field_that_is_given(scripted):
    names = [{"prompt_cache_key": "k"}, {"user": "u"}, {"id_slot": 0}, {}]
    users = [sent(scripted, name).user for name in names]
    assert len(set(users)) == len(names)
    assert sent(scripted, names[0] | names[1] | names[2]).user == users[0]
    assert sent(scripted, names[1] | names[2]).user == users[1]
    assert sent(scripted, {"id_slot": -1}).user == users[3]


def test_warming_shows_no_text_even_if_the_prompt_ends_inside_a_character(scripted):
    (choice,) = scripted.complete(tokens_of("🦊")[:2], max_tokens=0)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "length")


def test_priority_reaches_the_scheduler(scripted):
    assert sent(scripted, {"priority": -7}).priority == -7


def follows(first, second):
    """Whether a prompt goes back to the busier replica, which it was sent to before."""
    router, prompt = Router(2, 10_000, 256), list(range(400))
    idle, busy = Counter(), Counter([""])
    assert router.route(prompt, [idle, busy], "", first, [0, 1]) == 0
    return router.route([*prompt, 1], [busy, idle], "", second, [0, 1]) == 0


def test_the_router_follows_only_what_a_sequence_could_read():
    mine, yours = CacheOptions(namespace="mine"), CacheOptions(namespace="yours")
    uncached = CacheOptions(namespace="mine", read=False, max_stored_tokens=0)
    assert follows(mine, mine)
    assert follows(CacheOptions(namespace="mine", max_stored_tokens=200), mine)
    assert not follows(CacheOptions(namespace="mine", max_stored_tokens=5), mine)
    assert not follows(mine, yours)
    assert not follows(uncached, mine)
    assert not follows(mine, uncached)

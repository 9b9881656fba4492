import sys

import pytest

from stoker.engine.cache.owner import Owner
from stoker.engine.engine import Engine
from tests.support.fake_model import FakeRunner, engine_info
from tests.support.harness import Harness, text


def count_lines(function):
    """The lines of Python that a call runs: a measure of work that no clock disturbs."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


def empty_cache(**info):
    return Engine(FakeRunner(engine_info(**info))).cache


def lock(cache, tokens, user=""):
    match = cache.match("", tokens, len(tokens) - 1)
    return cache.lock(match, 0, Owner("", user), len(tokens), slot=0)


def store(cache, tokens, user=""):
    lease = lock(cache, tokens, user)
    lease.find_start(step=1)
    lease.fill(len(tokens), step=0)
    cache.unlock(lease)


def test_the_least_recently_used_prompt_is_evicted_from_its_end():
    harness = Harness(page_size=16, num_pages=10)
    for seed in (0, 1, 0):
        harness.ask(text(64, seed), 0)
    harness.ask(text(64, 2), 0)
    assert harness.ask(text(64, 1)[:40], 0).num_cached_tokens == 32
    assert harness.ask(text(64, 0)[:40], 0).num_cached_tokens == 39


def test_a_page_that_is_about_to_be_copied_is_not_the_one_evicted():
    harness = Harness(page_size=16, num_pages=4)
    harness.ask(text(24, 0), 0)
    harness.ask(text(24, 1), 0)
    assert harness.ask(text(24, 0), 0).num_cached_tokens == 23


def test_freed_pages_are_used_before_untouched_ones():
    harness = Harness(page_size=16, num_pages=512)
    for _ in range(20):
        harness.ask(text(40, 0), 30)
    assert len(harness.runner.pages) <= 5 + 1


@pytest.mark.parametrize("user", ["one", "number {}"])
def test_a_request_costs_no_more_with_more_cached_prompts_or_users(user):
    def lines_for_one_more(num_prompts):
        cache = empty_cache(num_pages=3 * num_prompts, page_size=16)
        for number in range(num_prompts):
            store(cache, [7, 7, 7] + [number] * 37, user.format(number))
        assert not cache.pool.free
        return count_lines(lambda: store(cache, [7, 7, 7] + [num_prompts] * 37))

    assert lines_for_one_more(2000) <= 1.1 * lines_for_one_more(20)


def test_a_long_prompt_is_matched_by_the_page_and_not_by_the_token():
    cache, prompt = empty_cache(num_pages=2000, page_size=32), text(40_000, 0)
    store(cache, prompt)
    assert count_lines(lambda: lock(cache, prompt)) < len(prompt)
    assert len(cache.pool.free) == 2000 - 1250 - 1

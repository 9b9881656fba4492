import random
from itertools import takewhile
from operator import eq

import pytest

from tests.support.fake_model import POISON, SLOW_CPU
from tests.support.harness import Harness, text

pytestmark = pytest.mark.parametrize("page_size", [1, 16, 32])


def pages_in_use(harness):
    return harness.runner.info.num_pages - harness.pool.num_available


@pytest.mark.parametrize("length", [1, 2, 31, 32, 33, 100])
def test_a_repeated_prompt_computes_one_token(page_size, length):
    harness = Harness(page_size=page_size)
    assert harness.ask(text(length, 0)).num_cached_tokens == 0
    assert harness.ask(text(length, 0)).num_cached_tokens == length - 1
    assert harness.runner.num_chunk_tokens == length + 1
    harness.check_replies()


def test_a_repeated_prompt_takes_no_more_pages(page_size):
    harness = Harness(page_size=page_size)
    harness.ask(text(50, 0), 30)
    num_cached = harness.pool.num_cached
    harness.ask(text(50, 0), 30)
    assert harness.pool.num_cached == num_cached


def test_reuse_is_the_longest_prefix_that_was_ever_computed(page_size):
    rng, harness, computed = random.Random(0), Harness(page_size=page_size, num_pages=1500), [[]]
    for _ in range(40):
        earlier = rng.choice(computed)
        prompt = earlier[: rng.randint(0, len(earlier))] + rng.choices([0, 1], k=rng.randint(1, 30))
        reply = harness.ask(prompt, rng.randint(0, 8))
        longest = max(sum(takewhile(bool, map(eq, prompt[:-1], tokens))) for tokens in computed)
        assert reply.num_cached_tokens == longest
        computed.append(prompt + reply.tokens[:-1])
    harness.check_replies()


def test_the_next_turn_of_a_chat_reuses_the_reply(page_size):
    harness = Harness(page_size=page_size)
    history = text(20, 0) + harness.ask(text(20, 0), 50).tokens
    # The reply's last token was drawn but never fed in.
    assert harness.ask(history + text(9, 1)).num_cached_tokens == len(history) - 1
    harness.check_replies()


def test_a_prompt_is_reused_while_its_sequence_still_decodes(page_size):
    harness = Harness(page_size=page_size)
    first = harness.submit(text(40, 0), 100)
    harness.step(3)
    second = harness.submit(text(40, 0))
    harness.step_until(lambda: second.reason)
    assert first.reason is None
    assert second.num_cached_tokens == 39


def test_clients_on_one_cold_prefix_compute_it_once_and_hold_it_once(page_size):
    harness = Harness(device=SLOW_CPU, page_size=page_size, num_pages=1000 // page_size + 16)
    replies = [harness.submit(text(650, 0) + text(5, client), 12) for client in range(8)]
    harness.step_until(lambda: all(reply.tokens for reply in replies))
    assert len(harness.running) == 8
    assert pages_in_use(harness) <= 650 // page_size + 8 * (17 // page_size + 2)
    harness.finish()
    assert [reply.num_cached_tokens for reply in replies] == [0] + [650] * 7
    assert harness.runner.num_chunk_tokens == 650 + 8 * 5
    harness.check_replies()


@pytest.mark.parametrize("length", [2, 34, 64, 90])
def test_the_choices_of_one_prompt_compute_it_once(page_size, length):
    harness = Harness(page_size=page_size)
    replies = [harness.submit(text(length, 0), 8, choice=choice) for choice in range(4)]
    harness.finish()
    assert harness.runner.num_chunk_tokens == length + 3
    assert len({tuple(reply.tokens) for reply in replies}) == 4
    harness.check_replies()


def test_a_shared_prefix_outlives_the_abort_of_the_client_that_computes_it(page_size):
    harness = Harness(page_size=page_size, max_prefill_length=50)
    for client in range(3):
        harness.submit(text(320, 0) + text(5, client))
    harness.step(3)
    harness.abort(0)
    harness.finish()
    assert harness.runner.num_chunk_tokens == 320 + 2 * 5
    harness.check_replies()


def test_a_shared_prefix_outlives_the_preemption_of_the_client_that_computes_it(page_size):
    # A stream that grows into the pool's last pages, while a prefix takes many steps.
    harness = Harness(page_size=page_size, num_pages=576 // page_size, max_prefill_length=2)
    harness.submit(text(2, 9), 300)
    harness.submit(text(384, 0) + text(32, 1))
    harness.step()
    harness.submit(text(384, 0) + text(8, 2))  # has less left, so it leads; and it is the newest
    harness.step()
    harness.step_until(lambda: 2 not in harness.running)
    assert 0 < harness.running[1].lease.num_computed < 384
    harness.abort(0)
    harness.finish()
    assert harness.runner.num_chunk_tokens == 2 + 384 + 32 + 8
    harness.check_replies()


def test_sequences_that_compute_equal_pages_end_up_with_the_same_page_ids(page_size):
    harness = Harness(page_size=page_size)
    replies = [harness.submit(text(10, 0), 200, temperature=0.0) for _ in range(2)]
    harness.step_until(lambda: all(len(reply.tokens) > 100 for reply in replies))
    first, second = (slot.pages[: 96 // page_size] for slot in harness.runner.slots.values())
    assert first == second
    harness.finish()
    harness.check_replies()


def test_prompt_logprobs_read_no_cache_but_fill_it(page_size):
    harness = Harness(page_size=page_size, num_pages=1024)
    replies = [harness.ask(text(300, 0), prompt_logprobs=0) for _ in range(2)]
    assert [reply.num_cached_tokens for reply in replies] == [0, 0]
    assert [len(reply.prompt_logprobs) for reply in replies] == [299, 299]
    assert harness.ask(text(300, 0)).num_cached_tokens == 299
    harness.check_replies()


@pytest.mark.parametrize("aborted", [False, True])
def test_a_failed_sequence_leaves_none_of_its_kv_in_the_cache(page_size, aborted):
    harness = Harness(page_size=page_size)
    harness.ask(text(70, 0))  # which shows that the whole pages of this prompt are finite
    prompt = [*text(70, 0), POISON, *text(70, 1)]
    failed = harness.submit(prompt)
    harness.step()
    if aborted:  # with the failing step under way
        harness.abort(1)
    harness.finish()
    assert failed.reason == ("abort" if aborted else "error")
    assert harness.ask(prompt).num_cached_tokens == 70 - 70 % page_size

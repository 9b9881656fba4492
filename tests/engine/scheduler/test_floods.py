"""One user's many long replies, beside other users."""

import pytest

from tests.support.harness import Harness, text


def flood(harness, count, max_tokens, user="flood", **options):
    seeds = range(len(harness.requests), len(harness.requests) + count)
    return [harness.submit(text(6, seed), max_tokens, user=user, **options) for seed in seeds]


def characters(harness):
    """How many tokens each finds cached."""
    return [harness.ask(text(40, 50 + n), 0, user=str(n)).num_cached_tokens for n in range(10)]


def admissions(plans):
    return [admission for plan in plans for admission in plan.admissions]


def longest_gap(harness, reply):
    """The most steps that pass without a token for it, from now to its end."""
    gaps = []
    while not reply.reason:
        count = len(reply.tokens)
        gaps.append(len(harness.step_until(lambda count=count: len(reply.tokens) > count)))
    return max(gaps)


@pytest.mark.parametrize("users", [["flood"], ["flood", "deluge"]])
@pytest.mark.parametrize("stored", [None, 0])
def test_long_replies_flush_nobody(users, stored):
    harness = Harness(page_size=4, num_pages=150)
    characters(harness)
    for user in users:
        flood(harness, 16 // len(users), 40, user, cache={"max_stored_tokens": stored})
    assert len(admissions(harness.finish())) <= 3 * 16, "nobody comes straight back"
    assert characters(harness) == [39] * 10
    harness.check_replies()


def test_a_flood_gives_back_what_modest_users_come_to_need():
    harness = Harness(page_size=4, num_pages=200)
    characters(harness)
    flood(harness, 12, 100)
    harness.step(25)
    for number in range(10):
        reply = harness.submit(text(40, 50 + number) + text(8, number), 8, user=str(number))
        harness.step_until(lambda reply=reply: reply.reason)
        assert reply.num_cached_tokens == 40
    harness.finish()
    assert characters(harness) == [39] * 10
    harness.check_replies()


def test_long_replies_have_all_that_modest_users_leave():
    harness = Harness(page_size=4, num_pages=130)
    harness.ask(text(40, 50), 0, user="modest")
    flood(harness, 10, 42)
    harness.finish()
    assert harness.engine.status().num_preemptions == 0


def test_a_users_only_reply_may_take_the_whole_pool():
    harness = Harness(page_size=4, num_pages=40)
    harness.ask(text(40, 50), 0, user="modest")
    flood(harness, 2, 154)
    harness.finish()
    harness.check_replies()


@pytest.mark.parametrize("priority", [0, 10])
@pytest.mark.parametrize("short_of", [{"num_pages": 64}, {"num_slots": 4}])
def test_a_newcomer_neither_waits_for_a_flood_nor_is_preempted_for_it(short_of, priority):
    harness = Harness(page_size=4, **short_of)
    flood(harness, 12, 60, priority=priority)
    harness.step(25)
    assert harness.engine.status().num_waiting
    assert longest_gap(harness, harness.submit(text(30, 50), 30, user="modest")) <= 3
    harness.finish()
    harness.check_replies()


def test_a_newcomer_preempts_no_better_priority_and_nobodys_only_sequence():
    harness = Harness(num_slots=4)
    flood(harness, 2, 20, priority=-1)
    flood(harness, 1, 20, "second")
    flood(harness, 1, 20, "third", priority=1)
    harness.step(3)
    harness.ask(text(10, 50), user="late")
    assert harness.engine.status().num_preemptions == 0


def test_nobody_is_preempted_for_a_newcomer_who_would_still_not_fit():
    harness = Harness(page_size=4, num_pages=40)
    flood(harness, 4, 20)
    harness.step(3)
    harness.ask(text(156, 50), user="late")
    assert harness.engine.status().num_preemptions == 0


def test_the_worst_priority_is_preempted_first_and_waits_behind_a_better():
    harness = Harness(page_size=4, num_pages=40)
    flood(harness, 4, 60, priority=10)
    harness.step(3)
    (urgent,) = flood(harness, 1, 60)
    assert longest_gap(harness, urgent) <= 3
    harness.finish()
    harness.check_replies()


def test_a_users_only_sequence_returns_before_those_that_have_not_begun():
    harness = Harness(page_size=4, num_pages=24, num_slots=2)
    first, _, third = (flood(harness, 1, 60, user)[0] for user in "abc")
    harness.step_until(lambda: first.reason)
    assert harness.engine.status().num_preemptions == 1
    assert not third.tokens


def test_a_sequence_that_is_always_the_first_to_be_preempted_still_ends():
    harness = Harness(page_size=4, num_pages=24, max_prefill_length=4)
    flood(harness, 2, 30)
    harness.step(2)
    last = harness.submit(text(50, 50), 30, user="last", priority=10)
    while not last.reason:
        assert len(harness.requests) < 40
        if harness.engine.status().num_waiting < 3:
            flood(harness, 1, 30)
        harness.step()
    harness.finish()
    harness.check_replies()

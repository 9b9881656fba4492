from tests.support.fake_model import TimedRunner
from tests.support.harness import Harness, text


def steps_under_a_flood(harness, reply):
    """Steps until `reply` starts, while short prompts arrive faster than they are served."""
    for step in range(500):
        if reply.tokens:
            return step
        for _ in range(3):
            harness.submit([100 + len(harness.requests)] * 32, 1)
        harness.step()
    raise AssertionError("starved")


def test_a_short_prompt_is_admitted_ahead_of_a_long_one():
    harness = Harness(num_slots=1)
    long, short = harness.submit(text(500, 0)), harness.submit(text(10, 1))
    harness.step_until(lambda: short.reason)
    assert long.reason is None


def test_a_long_prompt_is_admitted_once_it_has_aged():
    harness = Harness(TimedRunner, num_slots=1)
    assert 5 < steps_under_a_flood(harness, harness.submit(text(640, 0))) <= 3 * 640 // 32


def test_a_long_prompt_gets_a_quarter_of_the_prefill_among_short_ones():
    harness = Harness(TimedRunner, max_prefill_length=64)
    assert steps_under_a_flood(harness, harness.submit(text(640, 0))) <= 4 * 640 // 64 + 4


def test_a_short_prompt_does_not_wait_for_a_long_one_whose_start_it_shares():
    harness = Harness(max_prefill_length=64)
    harness.submit(text(1000, 0))
    harness.submit(text(2000, 1))
    harness.step(2)
    short = harness.submit(text(2000, 1)[:40])
    assert len(harness.step_until(lambda: short.tokens)) == 2
    harness.finish()
    harness.check_replies()


def steps_behind_a_backlog(**sender):
    """Steps until a prompt starts that is longer than each of a hundred that are all admitted."""
    harness = Harness(TimedRunner, num_pages=1000, num_slots=128, max_prefill_length=64)
    for number in range(100):
        harness.submit([100 + number] * 64, 1, user="flood")
    harness.step(10)
    reply = harness.submit(text(128, 0), **sender)
    return len(harness.step_until(lambda: reply.tokens))


def test_the_prefill_is_shared_between_users_and_follows_priority():
    assert steps_behind_a_backlog(user="flood") > 80
    assert steps_behind_a_backlog(user="other") <= 6
    assert steps_behind_a_backlog(user="flood", priority=-1) == 3


def test_a_prompt_of_the_last_priority_is_still_computed():
    harness = Harness(TimedRunner, max_prefill_length=64)
    reply = harness.submit(text(640, 0), priority=9)
    harness.step()
    assert steps_under_a_flood(harness, reply) <= 4 * 640 // 64 + 4

"""How a sequence starts, is preempted and ends."""

import pytest

from stoker.engine.step import MAX_SCORED_TOKENS
from tests.support.fake_model import POISON
from tests.support.harness import Harness, text


def test_a_newcomer_joins_the_running_batch_in_chunks():
    harness = Harness(max_prefill_length=40)
    harness.submit(text(10, 0), 50)
    harness.step(5)
    harness.submit(text(100, 1))
    mixed = [plan for plan in harness.finish() if plan.chunks]
    assert [len(plan.chunks[0].tokens) for plan in mixed] == [40, 40, 20]
    assert all(len(plan.decode_slots) == 1 for plan in mixed)
    harness.check_replies()


@pytest.mark.parametrize("max_tokens", [1, 2, 17])
def test_no_step_is_run_past_max_tokens(max_tokens):
    harness = Harness()
    reply = harness.ask(text(16, 0), max_tokens)
    assert (len(reply.tokens), reply.reason) == (max_tokens, "length")
    assert len(harness.runner.plans) == max_tokens


def test_max_tokens_0_only_warms_the_cache():
    harness = Harness()
    reply = harness.ask(text(40, 0), 0)
    assert (reply.tokens, reply.reason, reply.num_cached_tokens) == ([], "length", 0)
    assert [chunk.samples for plan in harness.runner.plans for chunk in plan.chunks] == [False]
    assert harness.ask(text(40, 0) + text(3, 1)).num_cached_tokens == 40


def test_a_stop_token_is_sent_and_the_token_drawn_after_it_is_not():
    harness = Harness()
    tokens = harness.ask(text(10, 0), 20).tokens
    reply = harness.ask(text(10, 0), 20, stop_token_ids=frozenset([tokens[5]]))
    assert (reply.tokens, reply.reason) == (tokens[: tokens.index(tokens[5]) + 1], "stop")


def test_a_sequence_may_fill_the_whole_pool():
    harness = Harness(page_size=16, num_pages=4)
    for seed in range(3):
        harness.submit(text(20, seed), 44)
    harness.finish()
    harness.check_replies()


def test_a_sequence_that_can_never_fit_fails_and_blocks_nobody():
    harness = Harness(page_size=16, num_pages=4)
    assert harness.submit(text(65, 0)).reason == "error"
    assert harness.ask(text(10, 0)).reason == "length"


def test_preemption_spares_the_oldest_and_changes_no_reply():
    harness = Harness(page_size=4, num_pages=24)
    for seed in range(4):
        harness.submit(text(8, seed), 70, logprobs=0)
    admissions = [admission for plan in harness.finish() for admission in plan.admissions]
    returning = {a.tokens[0] for a in admissions if len(a.tokens) > a.num_prompt_tokens}
    assert returning == {1, 2, 3}
    harness.check_replies()


def test_a_preempted_prompt_is_scored_in_full():
    harness = Harness(page_size=4, num_pages=30, max_prefill_length=2)
    harness.submit(text(2, 0), 60)
    harness.submit(text(100, 1), prompt_logprobs=0)
    assert sum(len(plan.admissions) for plan in harness.finish()) == 3
    harness.check_replies()


def test_scoring_is_spread_over_steps_without_holding_others_back():
    harness = Harness()
    harness.ask(text(200, 9))  # to learn that the device is fast
    harness.submit(text(2 * MAX_SCORED_TOKENS + 1, 0), 0, prompt_logprobs=0)
    harness.submit(text(260, 1), 0)
    plans = harness.finish()
    assert [sum(len(c.targets) for c in plan.chunks) for plan in plans] == [MAX_SCORED_TOKENS] * 2
    harness.check_replies()


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_an_abort_at_any_step_ends_that_sequence_alone_and_once(victim):
    for num_steps in range(28):
        harness = Harness(page_size=4, num_pages=8, num_slots=2, max_prefill_length=6)
        replies = [harness.submit(text(9, seed), 12) for seed in range(3)]
        harness.step(num_steps)
        expected = ["length"] * 3
        expected[victim] = replies[victim].reason or "abort"
        harness.abort(victim, victim, 99)
        assert replies[victim].reason == expected[victim]
        harness.finish()
        assert [reply.reason for reply in replies] == expected
        harness.check_replies()


def test_logits_that_are_not_finite_end_that_sequence_alone():
    harness = Harness()
    replies = [harness.submit([*text(40, 0), last], 10) for last in (POISON, 1, 2)]
    harness.finish()
    assert [reply.reason for reply in replies] == ["error", "length", "length"]
    harness.check_replies()

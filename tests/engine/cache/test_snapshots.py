"""What we promise of the cache, for models with a state and for those with windows."""

import pytest

from stoker.engine.cache.stops import BRANCH_MARGIN, MIN_GAIN
from stoker.ipc.calls import SetSystemPrompt, Unpin
from tests.support import fake_model
from tests.support.fake_model import POISON, SLOW_CPU, solo
from tests.support.harness import Harness, text

STATE = {"snapshot_pages": 8}
WINDOWS = {"num_window_tables": 2, "window": 40}
SYSTEM = text(203, 1)
OPENING = [7, 8, 9]  # of the assistant's turn


@pytest.fixture(params=[STATE, WINDOWS], ids=["state", "windows"])
def kind(request):
    return request.param


@pytest.fixture
def harness(kind):
    harness = Harness(**kind)
    yield harness
    harness.finish()
    harness.check_replies()


def chat(history, question, **options):
    """The arguments of a request, with the boundaries that a template gives."""
    ends = {len(SYSTEM), len(history), len(history + question)}
    return {
        "prompt": history + question + OPENING,
        "cache": {"boundaries": tuple(sorted(ends))},
    } | options


def forget_loose_windows(harness):
    """As a full pool does first, so that only snapshots serve."""
    while harness.pool.num_cached and getattr(victim := harness.pool.victim(), "rank", None) == 0:
        harness.engine.cache.evict(victim)


def ask(harness, prompt, max_tokens=4, **options):
    forget_loose_windows(harness)
    return harness.ask(prompt, max_tokens, **options)


def test_the_second_request_with_a_system_prompt_reuses_all_of_it(harness):
    assert ask(harness, **chat(SYSTEM, text(90, 2))).num_cached_tokens == 0
    assert ask(harness, **chat(SYSTEM, text(90, 3))).num_cached_tokens == len(SYSTEM)
    assert harness.engine.status().num_recomputed_tokens == 0


@pytest.mark.parametrize("is_chat", [True, False], ids=["chat", "raw"])
@pytest.mark.parametrize("max_prefill_length", [50, 2048])
def test_sixteen_that_arrive_cold_compute_their_prefix_once(kind, is_chat, max_prefill_length):
    harness = Harness(max_prefill_length=max_prefill_length, num_pages=2000, **kind)
    for seed in range(2, 18):
        request = chat(SYSTEM, text(20, seed))
        harness.submit(request["prompt"], cache=request["cache"] if is_chat else None)
    harness.finish()
    harness.check_replies()
    assert harness.runner.num_chunk_tokens == len(SYSTEM) + 16 * 23


def test_cold_requests_wait_at_each_level_that_they_share(harness):
    for group in range(2, 5):
        for seed in range(10, 14):
            harness.submit(SYSTEM + text(70, group) + text(9, seed))
    harness.finish()
    assert harness.runner.num_chunk_tokens == len(SYSTEM) + 3 * 70 + 12 * 9


def test_another_takes_over_from_a_producer_that_is_aborted(kind):
    harness = Harness(max_prefill_length=50, **kind)
    for seed in range(2, 8):
        harness.submit(SYSTEM + text(9, seed))
    harness.step(2)
    harness.abort(0)
    harness.finish()
    harness.check_replies()
    assert harness.runner.num_chunk_tokens == len(SYSTEM) + 5 * 9


def test_one_that_waits_lends_its_priority_to_its_producer(kind):
    harness = Harness(max_prefill_length=50, **kind)
    harness.submit(SYSTEM + text(900, 2), priority=5)
    rival = harness.submit(text(700, 3))
    urgent = harness.submit(SYSTEM + text(9, 4), priority=-1)
    assert len(harness.step_until(lambda: urgent.tokens)) < 10
    assert not rival.tokens


@pytest.mark.parametrize("length", [208, 209, 210, 211, 212])
@pytest.mark.parametrize("is_warm", [False, True])
def test_the_choices_of_one_prompt_start_together_wherever_its_pages_end(harness, length, is_warm):
    options = {"cache": {"boundaries": (length - 3,)}, "temperature": 1.0}
    if is_warm:
        ask(harness, text(length, 1), **options)
    replies = [harness.submit(text(length, 1), 20, choice=n, **options) for n in range(16)]
    assert len(harness.step_until(lambda: all(reply.tokens for reply in replies))) <= 5
    assert harness.runner.num_chunk_tokens <= length + 16 * 3


def test_a_repeated_prompt_computes_one_token(harness):
    ask(harness, SYSTEM, 60)
    assert ask(harness, SYSTEM).num_cached_tokens == len(SYSTEM) - 1


@pytest.mark.parametrize("speculates", [False, True])
@pytest.mark.parametrize("ends_by", ["length", "stop"])
def test_the_next_turn_reuses_the_whole_conversation(kind, speculates, ends_by):
    harness, history = Harness(device=SLOW_CPU, speculates=speculates, **kind), SYSTEM
    stops = {"stop_token_ids": frozenset([4]), "min_tokens": 30} if ends_by == "stop" else {}
    for turn in range(4):
        request = chat(history, text(30, 2 + turn), max_tokens=60, top_k=6, **stops)
        reply = ask(harness, **request)
        assert reply.reason == ends_by
        assert reply.num_cached_tokens >= (len(history) - 1 if turn else 0)
        history = request["prompt"] + reply.tokens
    assert speculates == any(plan.drafts for plan in harness.runner.plans)
    harness.check_replies()


def test_the_next_turn_reuses_all_before_the_reasoning_that_it_drops(harness):
    history = SYSTEM
    for turn in range(4):
        question = text(30, 2 + turn)
        reply = ask(harness, **chat(history, question, max_tokens=90))
        assert reply.num_cached_tokens == (len(history) - 20 if turn else 0)
        history = history + question + text(20, 20 + turn)


def test_an_edit_of_the_last_question_reuses_all_before_it(harness):
    first = chat(SYSTEM, text(30, 2), max_tokens=60)
    history = first["prompt"] + ask(harness, **first).tokens + text(5, 3)
    ask(harness, **chat(history, text(80, 4), max_tokens=60))
    assert ask(harness, **chat(history, text(80, 5))).num_cached_tokens == len(history)


def test_a_raw_prefix_is_reused_from_the_third_request(harness):
    replies = [ask(harness, SYSTEM + text(90, seed)) for seed in (2, 3, 4)]
    assert [reply.num_cached_tokens for reply in replies] == [0, 0, len(SYSTEM)]
    assert harness.engine.status().num_recomputed_tokens == len(SYSTEM)


def test_a_raw_prefix_is_reused_though_the_first_two_requests_agreed_beyond_it(harness):
    for seed in (2, 3):
        ask(harness, SYSTEM + OPENING + text(90, seed))
    assert ask(harness, SYSTEM + text(90, 4)).num_cached_tokens > len(SYSTEM) - BRANCH_MARGIN
    assert ask(harness, SYSTEM + text(90, 5)).num_cached_tokens > len(SYSTEM) - MIN_GAIN


@pytest.mark.parametrize("length", [1, 15, 16, 203, 208])
def test_a_pin_hits_to_its_last_token_after_a_flood(kind, length):
    harness = Harness(num_pages=120, **kind)
    harness.pin("kept", text(length, 1))
    for seed in range(2, 12):
        harness.ask(text(300, seed))
    assert harness.ask(text(length, 1) + text(9, 2)).num_cached_tokens == length
    num_computed = harness.runner.num_chunk_tokens
    assert harness.pin("again", text(length, 1)).num_cached_tokens == length
    assert harness.runner.num_chunk_tokens == num_computed + 1
    for name in ("kept", "again"):
        harness.call(Unpin, name=name)
    assert harness.pool.num_pinned == 0
    harness.check_replies()


def test_a_pin_may_be_one_token_shorter_than_the_context(kind):
    info = fake_model.replace(fake_model.engine_info(**kind), context_length=64)
    harness = Harness(fake_model.FakeRunner(info))
    assert harness.pin("kept", text(63, 1)).pin.num_tokens == 63


def test_the_system_prompt_serves_every_namespace_and_none_writes_its_pages(kind):
    harness = Harness(system_prompt=SYSTEM, **kind)
    pages = {node.page for node in harness.pool.system}
    for name in "abc":
        options = {"tenant": name, "cache": {"namespace": name}}
        assert ask(harness, SYSTEM + text(9, 2), **options).num_cached_tokens == len(SYSTEM)
        harness.submit(SYSTEM[:100] + text(9, 2), **options)
        tables = [update.pages for plan in harness.finish() for update in plan.page_updates]
        assert all(pages.isdisjoint(table) for table in tables)
    harness.check_replies()


@pytest.mark.parametrize("new", [SYSTEM + text(30, 9), SYSTEM[:100], text(50, 9)], ids=len)
@pytest.mark.parametrize("num_steps", range(4))
def test_requests_outlive_the_system_prompt_that_they_were_admitted_with(kind, new, num_steps):
    harness = Harness(system_prompt=SYSTEM, max_prefill_length=32, num_pages=150, **kind)
    harness.send(SetSystemPrompt, tokens=new)
    harness.step(num_steps)
    for seed in range(2, 8):
        harness.submit(SYSTEM + text(120, seed), tenant="A")
    harness.finish()
    assert harness.ask(new + text(9, 2)).num_cached_tokens == len(new)
    assert harness.pool.num_pinned == harness.pool.num_pages - harness.pool.num_usable
    harness.check_replies()


def test_a_long_prompt_that_is_aborted_keeps_its_work(kind):
    harness = Harness(max_prefill_length=100, **kind)
    harness.submit(text(1000, 1))
    harness.step(4)
    harness.abort(0)
    harness.finish()
    assert ask(harness, text(1000, 1)).num_cached_tokens == 400
    harness.check_replies()


def test_a_sequence_that_gives_up_its_slot_goes_on_where_it_was(kind):
    harness = Harness(num_slots=2, **kind)
    for seed in (1, 2):
        harness.submit(text(50, seed), 100, tenant="A")
    harness.step(40)
    harness.ask(text(50, 3), tenant="B")
    assert harness.engine.admission.num_preemptions == 1
    assert harness.runner.num_chunk_tokens == 3 * 50 + 1
    harness.check_replies()


def test_only_the_tokens_that_may_be_stored_are_reused(harness):
    ask(harness, SYSTEM, 40, cache={"max_stored_tokens": 100, "boundaries": (150,)})
    assert harness.engine.status().num_snapshots == 1
    assert (
        ask(harness, SYSTEM, cache={"read": False, "max_stored_tokens": 0}).num_cached_tokens == 0
    )
    assert ask(harness, SYSTEM).num_cached_tokens == 100


def test_a_snapshot_that_is_not_finite_fails_one_request_and_is_gone(kind, monkeypatch):
    harness = Harness(**kind)
    harness.ask(**chat(SYSTEM, text(9, 2)))
    request = chat(SYSTEM, text(60, 3))
    with monkeypatch.context() as patch:  # a fault of the hardware, which no draw shows
        patch.setattr(fake_model, "next_kv", lambda *_: -1)
        harness.ask(**request, max_tokens=0)
    assert harness.ask(**request).reason == "error"
    again = harness.ask(**request)
    assert again == solo(harness.requests[-1])
    assert again.num_cached_tokens >= len(SYSTEM) // 16 * 16


def test_a_prompt_that_is_not_finite_leaves_no_snapshot(harness):
    ask(harness, **chat(SYSTEM, [POISON, *text(60, 3)]))
    assert harness.engine.status().num_snapshots == 0


def test_a_few_tokens_are_worth_no_step():
    harness = Harness(**STATE)
    harness.ask(**chat(SYSTEM[:195], text(30, 2)) | {"cache": {"boundaries": (195,)}})
    harness.submit(SYSTEM[:195] + text(30, 2)[:5] + text(MIN_GAIN - 6, 3), 1)
    assert sum(len(plan.chunks) for plan in harness.finish()) == 1


def test_the_status_counts_snapshots_within_the_pool(harness):
    harness.ask(**chat(SYSTEM, text(90, 2), max_tokens=60))
    status, info = harness.engine.status(), harness.runner.info
    assert status.num_snapshots == 3
    assert 0 < status.snapshot_tokens < status.cached_tokens
    assert (status.used_tokens, status.total_tokens) == (0, info.pool_tokens)

"""Requests across the deaths of schedulers and the detokenizer, with no processes."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker.frontend.api.common.timings import make_timings
from stoker.frontend.errors import ApiError
from stoker.frontend.recovery.backlog import MAX_UNTRIED
from stoker.frontend.recovery.culprits import CULPRIT_CRASHES
from stoker.frontend.stats.metrics import Metrics
from tests.support.crashing import System, in_loop
from tests.support.fake_model import POISON, engine_info
from tests.support.harness import text
from tests.support.scripted import ScriptedServer
from tests.support.scripted_scheduler import FATAL_ENDING
from tests.support.server import wait_until


def random_request(rng):
    logprobs, echo = rng.choice([None, 0]), rng.random() < 0.3
    return {
        "prompt": text(rng.randrange(1, 30), rng.randrange(3)),
        "max_tokens": rng.randrange(40),
        "n": rng.choice([1, 1, 3]),
        "grammar": rng.choice([None, None, "stop 12"]),
        "stop": rng.choice([(), ("!", "\x01\x02\x00\x00")]),
        "echo": echo,
        "seed": rng.randrange(99),
        "top_k": rng.choice([0, 8]),
        "stop_token_ids": frozenset([40]),
        "min_tokens": rng.choice([0, 10]),
        "logprobs": logprobs,
        "prompt_logprobs": logprobs if echo else None,
    }


def said(reply):
    return [(e.text, e.logprobs, e.finish_reason, e.num_choice_tokens) for e in reply]


def totals(system):
    stats = system.stats()
    named = {(g, k): v for g in stats if isinstance(stats[g], dict) for k, v in stats[g].items()}
    return {key: value for key, value in named.items() if key[1].endswith("_total")}


@pytest.mark.parametrize("seed", range(12))
@in_loop
async def test_random_deaths_change_no_reply_and_no_count(seed):
    rng = random.Random(seed)
    asked = [random_request(rng) for _ in range(20)]
    calm = System()
    expected = await calm.finish([calm.submit(**request) for request in asked])

    shape = {"num_pages": 40, "page_size": 4, "max_prefill_length": 16, "speculates": seed % 2}
    system, requests = System(1 + seed % 3 // 2, **shape), []
    before, replies = totals(system), []
    for batch in (asked[:7], asked[7:14], asked[14:]):
        waiting, first = list(batch), len(requests)
        for _ in range(CULPRIT_CRASHES - 1):
            for _ in range(rng.randrange(25)):
                if waiting and rng.random() < 0.5:
                    requests.append(system.submit(**waiting.pop(0)))
                if rng.random() < 0.3:
                    system.revive()
                system.turn(num_heard=rng.randrange(6))
                before, earlier = totals(system), before
                assert all(value >= earlier[key] for key, value in before.items())
            number = rng.randrange(len(system.replicas))
            if rng.random() < 0.4:
                system.replace_detokenizer(num_lost=rng.randrange(9))
            elif system.replicas[number].engine:
                system.kill(number)
        requests += [system.submit(**request) for request in waiting]
        replies += await system.finish(requests[first:])

    assert list(map(said, replies)) == list(map(said, expected))
    stats = system.stats()
    for name in ("completed", "prefilled", "prompt_tokens_total", "completion_tokens_total"):
        assert stats["requests"][name] == calm.stats()["requests"][name]
    cached = sum(generation.num_cached_tokens for generation in requests)
    assert stats["requests"]["cached_prompt_tokens_total"] == cached
    assert stats["recovery"]["replays_total"]
    assert (stats["sequences"]["running"], stats["sequences"]["waiting"]) == (0, 0)
    assert not stats["requests"]["active"]


@pytest.mark.parametrize("victim", ["scheduler", "detokenizer"])
@pytest.mark.parametrize("num_turns", range(2, 9))
@in_loop
async def test_usage_and_progress_do_not_show_the_second_attempt(victim, num_turns):
    system = System(max_prefill_length=16)
    generation = system.submit(text(70, 1), 8)
    for _ in range(num_turns):
        system.turn()
    queue_ms = make_timings(generation).queue_ms
    system.kill() if victim == "scheduler" else system.replace_detokenizer(0)
    events = await anext(generation)
    system.revive()
    while generation.outcome is None:
        system.turn()
    events += await anext(generation)
    processed = [each.progress.processed for each in events if each.progress]
    assert (processed[0], processed[-1], processed) == (0, 70, sorted(set(processed)))
    timings = make_timings(generation)
    assert (timings.cache_n, timings.prompt_n, timings.predicted_n) == (0, 70, 8)
    assert (generation.num_cached_tokens, timings.queue_ms) == (0, queue_ms)


@pytest.mark.parametrize("num_replicas", [1, 2])
@pytest.mark.parametrize("fatal_position", [None, 205], ids=["in its prefill", "in its reply"])
@in_loop
async def test_a_request_that_crashes_its_scheduler_is_the_only_one_to_fail(
    num_replicas, fatal_position
):
    system, calm = System(num_replicas, num_slots=4), System()
    system.is_fatal = lambda plan: (
        fatal_position in plan.decode_positions
        or any(POISON in chunk.tokens for chunk in plan.chunks)
    )
    poison = [*text(199, 7), 1 if fatal_position else POISON]
    others = [text(150 if seed < 3 or fatal_position else 200, seed) for seed in range(40)]
    requests = [system.submit(prompt, 12) for prompt in others[:6]]
    requests += [system.submit(poison, 12, n=2)]
    requests += [system.submit(prompt, 12) for prompt in others[6:]]
    replies = await system.finish(requests)

    error = replies.pop(6)
    assert (error.status, error.code) == (500, "worker_crashed")
    expected = await calm.finish([calm.submit(prompt, 12) for prompt in others])
    assert list(map(said, replies)) == list(map(said, expected))
    assert system.crashes.count(True) == 2
    assert system.crashes.count(False) <= 2 * num_replicas
    with pytest.raises(ApiError, match="refused for 10 minutes"):
        system.submit(poison, 12, seed=5)


@in_loop
async def test_a_culprit_gets_nobody_elses_request_for_its_prompt_refused():
    system = System()
    system.is_fatal = lambda plan: any(each.sampling.logit_bias for each in plan.admissions)
    requests = [system.submit([1], 9, logit_bias={7: 1.0}), system.submit([1], 9)]
    error, reply = await system.finish(requests)
    assert (error.code, reply[0].num_choice_tokens) == ("worker_crashed", 9)
    system.is_fatal = lambda plan: False
    requests = [system.submit([1], 9), system.submit([1], 9, user="other", logit_bias={7: 1.0})]
    assert [reply[0].num_choice_tokens for reply in await system.finish(requests)] == [9, 9]


@in_loop
async def test_replicas_that_die_together_make_no_request_a_culprit():
    system = System(CULPRIT_CRASHES)
    requests = [system.submit([1], 9)]
    for number in range(CULPRIT_CRASHES):  # each is sent the request before its death is known
        system.kill(number)
    (reply,) = await system.finish(requests)
    assert (reply[0].num_choice_tokens, system.crashes) == (9, [False] * CULPRIT_CRASHES)


@pytest.mark.parametrize("arrives", ["before the crash", "after it"])
@in_loop
async def test_one_users_long_queue_does_not_hold_up_another_after_a_crash(arrives):
    system = System(num_slots=2)
    batch = [system.submit(text(9, seed), 4, user="batch") for seed in range(4 * MAX_UNTRIED)]
    if arrives == "after it":
        system.kill()
    generation = system.submit([1], 4, user="chat")
    if arrives == "before the crash":
        system.kill()
    system.revive()
    while generation.outcome is None:
        system.turn()
    assert sum(each.outcome is not None for each in batch) <= 4


@pytest.mark.parametrize("max_tokens", [2, 200], ids=["short replies", "long replies"])
@in_loop
async def test_a_tenants_many_users_do_not_hold_up_another_tenant_after_a_crash(max_tokens):
    system = System(num_slots=2)
    batch = [
        system.submit(text(9, seed), max_tokens, user=str(seed), tenant="A")
        for seed in range(4 * MAX_UNTRIED)
    ]
    generation = system.submit([1], 4, user="chat", tenant="B")
    system.kill()
    system.revive()
    num_turns = 0
    while generation.outcome is None:
        system.turn()
        num_turns += 1
    assert num_turns <= 15
    assert sum(each.outcome is not None for each in batch) <= 8


@in_loop
async def test_a_request_that_another_tenant_leaves_no_room_may_be_sent_again():
    system = System(num_pages=32)
    await system.finish([system.submit(text(200, 1), 1, tenant="B")])
    (error,) = await system.finish([system.submit(text(300, 2), 200, tenant="A")])
    assert (error.status, error.code) == (429, "pool_full")
    assert "Retry-After" in error.headers


@in_loop
async def test_a_grammar_that_fails_is_the_clients_error_and_bad_logits_are_ours():
    system = System()
    requests = [system.submit([1], 9, grammar="error 3"), system.submit([POISON], 9)]
    assert [error.status for error in await system.finish(requests)] == [400, 500]


@in_loop
async def test_requests_that_progress_or_wait_outlive_any_number_of_crashes():
    system = System(num_slots=2)
    requests = [system.submit(text(9, seed), 60) for seed in range(3 * MAX_UNTRIED)]
    for _ in range(5 * CULPRIT_CRASHES):
        for _ in range(15):
            system.turn()
        system.kill()
        system.revive()
    replies = await system.finish(requests)
    assert [reply[0].num_choice_tokens for reply in replies] == [60] * len(requests)


@in_loop
async def test_held_sequences_count_as_waiting_and_can_be_cancelled_or_failed():
    system = System()
    left, failed = system.submit([1], 50), system.submit([2], 50)
    for _ in range(5):
        system.turn()
    system.kill()
    late = system.submit([3], 50)
    assert system.stats()["sequences"] == {"running": 0, "waiting": 3, "preemptions_total": 0}
    assert 'stoker_held_sequences{model_name="m"} 3' in metrics(system)
    system.schedulers.release(left)
    system.revive()
    assert [message.prompt for message in system.replicas[0].inbox] == [[2], [3]]
    assert 'stoker_replayed_sequences_total{engine="0",model_name="m"} 1' in metrics(system)
    system.kill()
    system.schedulers.fail_all(ApiError(503, "closed"))
    assert list(map(str, await system.finish([failed, late]))) == ["closed", "closed"]
    assert not system.replicas[0].runner.plans


@in_loop
async def test_sequences_move_to_a_live_replica_at_once():
    system = System(2)
    requests = [system.submit(text(20, seed), 9) for seed in range(4)]
    system.turn()
    system.kill(0)
    for _ in range(20):
        system.turn()
    assert [each.outcome for each in requests] == ["completed"] * 4


@in_loop
async def test_the_detokenizer_forgets_a_dead_schedulers_streams():
    system = System()
    system.submit([1], 50, n=3)
    system.turn()
    system.kill()
    system.revive()
    system.turn()
    assert len(system.detokenizer) == 3


@in_loop
async def test_nothing_is_computed_while_there_is_no_detokenizer():
    system = System()
    requests = [system.submit(text(40, 1), 9)]
    system.schedulers.suspend_all()
    requests += [system.submit(text(40, 2), 9)]
    for _ in range(5):
        system.turn()
    assert not system.replicas[0].runner.plans
    system.replace_detokenizer(num_lost=0)
    assert [reply[0].num_choice_tokens for reply in await system.finish(requests)] == [9, 9]
    assert [generation.num_cached_tokens for generation in requests] == [0, 0]


@in_loop
async def test_a_status_that_died_with_the_detokenizer_is_sent_again():
    system = System()
    generation = system.submit([1], 50)
    system.turn()
    system.schedulers.release(generation)
    system.turn(num_heard=0)
    system.replace_detokenizer(num_lost=99)
    assert system.stats()["sequences"]["running"] == 1
    system.turn()
    assert system.stats()["sequences"]["running"] == 0


@pytest.mark.parametrize(
    ("prompt_length", "num_tokens", "expected"),
    [(10, 5, 22), (10, 22, 22), (10, 30, 30), (40, 5, 5)],
    ids=["there is room", "it is just full", "the output is too long", "so is the prompt"],
)
@in_loop
async def test_a_reply_ends_at_the_limit_of_a_context_that_shrank_in_a_restart(
    prompt_length, num_tokens, expected
):
    system = System()
    generation = system.submit(text(prompt_length, 1), system.info.context_length - prompt_length)
    while generation.num_completion_tokens < num_tokens:
        system.turn()
    system.kill()
    system.info = engine_info(num_pages=8, page_size=4)
    ((last,),) = await system.finish([generation])
    assert (last.finish_reason, last.num_choice_tokens) == ("length", expected)
    assert generation.sequences[0].is_context_full


@in_loop
async def test_a_held_prompt_that_a_shrunken_context_cannot_take_is_refused_as_too_long():
    system = System()
    requests = [system.submit(text(32, 1), 9, n=2), system.submit([1], 9)]
    system.kill()
    system.info = engine_info(num_pages=8, page_size=4)
    error, reply = await system.finish(requests)
    assert (error.code, reply[0].num_choice_tokens) == ("context_length_exceeded", 9)


@pytest.mark.slow
def test_a_server_outlives_a_fatal_prompt_within_three_restarts(tmp_path):
    with ScriptedServer(tmp_path, "--max-restarts", 3) as server, ThreadPoolExecutor() as threads:
        server.wait_ready().say(" red blue", seconds_a_step=0.02)
        others = [threads.submit(server.complete, "The", max_tokens=200) for _ in range(3)]
        wait_until(lambda: len(server.received()) == 3)
        for _ in range(3):  # as an SDK retries
            status, body = server.request("/v1/completions", {"prompt": FATAL_ENDING})
            assert (status, body["error"]["code"]) == (500, "worker_crashed")
        assert [each.result()["choices"][0]["text"] for each in others] == [" red blue" * 100] * 3
        assert server.request("/v1/stats")[1]["recovery"]["restarts_total"] == CULPRIT_CRASHES


def metrics(system):
    return Metrics(system.tracker, system.info, "m").render().decode()

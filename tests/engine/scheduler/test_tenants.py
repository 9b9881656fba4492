"""Whatever tenant A does, tenant B keeps its share."""

import random

import pytest

from stoker.engine.cache.user_shares import IDLE_SECONDS
from stoker.ipc.calls import ExportTokens
from tests.support.fake_model import SLOW_CPU, TimedRunner
from tests.support.harness import Harness, text


def send(harness, tenant, prompt, max_tokens=4, user="", **options):
    options |= {"tenant": tenant, "user": tenant + user, "cache": {"namespace": tenant}}
    return harness.submit(prompt, max_tokens, **options)


def ask(harness, tenant, prompt, max_tokens=0, **options):
    reply = send(harness, tenant, prompt, max_tokens, **options)
    harness.step_until(lambda: reply.reason)
    return reply


def flood(harness, count, length, max_tokens, kind="users", tenant="A"):
    """A well-behaved tenant sends the kind "plain"."""
    replies = []
    for number in range(len(harness.requests), len(harness.requests) + count):
        prompt = text(length, 0 if kind == "choices" else number)
        user = str(number) if kind in ("users", "both") else ""
        priority = {"choices": -1, "both": -number}.get(kind, 0)
        replies.append(send(harness, tenant, prompt, max_tokens, user, priority=priority))
    return replies


def num_running(harness, tenant):
    return sum(each.sequence.owner.tenant == tenant for each in harness.running.values())


KINDS = ["plain", "users", "choices", "both"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("short_of", [{"num_slots": 16}, {"num_pages": 80, "num_slots": 64}])
def test_a_first_token_waits_for_no_tenant_that_fills_the_server(kind, short_of):
    harness = Harness(TimedRunner, **short_of)
    flood(harness, 400, 20, 300, kind)
    harness.step(100)
    reply = send(harness, "B", text(100, 1), 30, priority=9)
    assert len(harness.step_until(lambda: reply.tokens)) == 2
    assert len(harness.step_until(lambda: reply.reason)) == 29


@pytest.mark.parametrize("is_b_idle", [False, True])
def test_steps_are_short_while_another_tenant_may_send_a_request(is_b_idle):
    harness = Harness(TimedRunner, SLOW_CPU, num_pages=20_000)
    ask(harness, "B", text(100, 1), 1)
    harness.now += is_b_idle * (IDLE_SECONDS + 1)
    send(harness, "A", text(2000, 2), 1)
    longest = max(SLOW_CPU.seconds(plan) for plan in harness.finish()[5:])
    assert longest > 0.75 if is_b_idle else longest < 0.15


@pytest.mark.parametrize("kind", KINDS)
def test_lent_places_come_back_in_one_step_and_no_more_than_those(kind):
    harness = Harness(TimedRunner, num_slots=12)
    flood(harness, 30, 20, 100, kind)
    harness.step(3)
    for tenant, share in (("B", 6), ("C", 4)):
        flood(harness, 30, 20, 100, "plain", tenant)
        harness.step()
        assert num_running(harness, tenant) == num_running(harness, "A") == share
    harness.step(50)
    assert harness.engine.status().num_preemptions == 6 + 4


def test_tenants_take_turns_at_a_single_place():
    harness = Harness(TimedRunner, num_slots=1)
    flood(harness, 400, 3, 1, "both")
    flood(harness, 3, 3, 1, "plain", "B")
    harness.finish()
    order = [harness.requests[id].tenant for output in harness.outputs for id in output.ids]
    assert "".join(order[:7]) == "ABABABA"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [30, 3000])
def test_prefill_time_is_halved_between_two_tenants(kind, length):
    def seconds_to_first_token(num_others):
        harness = Harness(TimedRunner, SLOW_CPU, num_pages=40_000, num_slots=256)
        ask(harness, "C", text(2000, 2))  # from which the device's prices are learnt
        flood(harness, num_others, length, 1, kind)
        harness.step()
        reply = send(harness, "B", text(1500, 1), 1)
        plans = harness.step_until(lambda: reply.tokens)
        if all(chunk.start + len(chunk.tokens) != 1500 for chunk in plans[-1].chunks):
            del plans[-1]  # it was only launched
        return sum(map(SLOW_CPU.seconds, plans))

    assert seconds_to_first_token(150) <= 2.2 * seconds_to_first_token(0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("length", "max_tokens"), [(200, 1), (10, 300), (1000, 900)])
def test_a_flood_evicts_nothing_of_a_tenant_within_its_share(kind, length, max_tokens):
    harness = Harness(TimedRunner, num_pages=128)
    ask(harness, "B", text(901, 1))
    flood(harness, 40, length, max_tokens, kind)
    harness.finish()
    assert ask(harness, "B", text(901, 1)).num_cached_tokens == 900


def test_pages_that_a_tenants_users_have_in_common_count_against_it():
    harness = Harness(TimedRunner, num_pages=128)
    ask(harness, "B", text(901, 1))
    for number in range(20):
        for user in "xy":
            send(harness, "A", text(400, number) + text(20, ord(user)), 20, f"{user}{number}")
    harness.finish()
    assert ask(harness, "B", text(901, 1)).num_cached_tokens == 900


def test_a_tenants_users_divide_its_part():
    harness = Harness(TimedRunner, num_pages=128)
    ask(harness, "B", text(1001, 1))
    ask(harness, "A", text(401, 1), user="modest")
    flood(harness, 40, 100, 50, "plain")
    harness.finish()
    assert ask(harness, "A", text(401, 1), user="modest").num_cached_tokens == 400
    assert ask(harness, "B", text(1001, 1)).num_cached_tokens == 1000


def is_turned_away(harness, reply):
    id = next(id for id, each in enumerate(harness.replies) if each is reply)
    (end,) = (each for output in harness.outputs for each in output.finished if each.id == id)
    return end.reason == "error" and end.is_busy and not end.is_invalid


@pytest.mark.parametrize("disk_bytes", [0, 5000], ids=["no disk", "too small a disk"])
def test_a_very_long_request_has_only_what_the_other_shares_leave(tmp_path, disk_bytes):
    harness = Harness(folder=disk_bytes and tmp_path, disk_bytes=disk_bytes, num_pages=128)
    ask(harness, "B", text(896, 1))
    assert is_turned_away(harness, ask(harness, "A", text(2000, 2)))
    assert "1024 always fit" in harness.outputs[-1].finished[0].error
    export = {"tokens": text(2000, 2), "path": str(tmp_path / "kv")}
    assert harness.call(ExportTokens, namespace="A", tenant="A", **export).reason == "no_room"
    reply = ask(harness, "A", text(1100, 2), 900)
    assert is_turned_away(harness, reply)
    assert 1100 + len(reply.tokens) == 2048 - 896 + 1
    assert ask(harness, "B", text(896, 1)).num_cached_tokens == 895

    harness.now += IDLE_SECONDS + 1
    assert ask(harness, "A", text(2000, 2)).reason == "length"
    harness.finish()


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize(("length", "max_tokens"), [(500, 12), (200, 312)])
def test_with_a_disk_a_request_has_the_whole_context(tmp_path, is_pinned, length, max_tokens):
    harness = Harness(folder=tmp_path, num_pages=32)
    pin(harness, "B", "p", text(200, 1)) if is_pinned else ask(harness, "B", text(200, 1))
    assert len(ask(harness, "A", text(length, 2), max_tokens).tokens) == max_tokens
    harness.finish()
    assert ask(harness, "B", text(201, 1)).num_cached_tokens == 200


@pytest.mark.parametrize(("length", "max_tokens"), [(1500, 10), (1000, 510)])
def test_an_absent_tenants_pins_give_way_to_a_very_long_request(length, max_tokens):
    harness = Harness(TimedRunner, num_pages=128)
    pin(harness, "B", "p", text(400, 1))
    assert is_turned_away(harness, ask(harness, "A", text(2000, 2)))
    harness.now += IDLE_SECONDS + 1
    ask(harness, "C", text(500, 3))
    for seed in (4, 5):  # that the pin is made again does not bring its tenant back
        assert len(ask(harness, "A", text(length, seed), max_tokens).tokens) == max_tokens
        harness.finish()
    assert ask(harness, "C", text(500, 3)).num_cached_tokens == 499
    assert ask(harness, "B", text(401, 1)).num_cached_tokens == 400


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_very_long_request_does_not_wait_for_ever_beside_a_busy_tenant(is_pinned):
    harness = Harness(TimedRunner, num_pages=120)
    pin(harness, "C", "p", text(900, 1)) if is_pinned else ask(harness, "C", text(10, 1))
    for seed in range(200):
        send(harness, "B", text(50, seed), 5 + seed % 7)
        if not is_pinned:
            send(harness, "B", text(200, seed), 5 + seed % 7)
    harness.step(5)
    long = send(harness, "A", text(1000 if is_pinned else 1200, 2), 1)
    assert len(harness.step_until(lambda: long.reason)) < 30


def test_a_prompt_that_can_never_fit_is_refused_alike_beside_any_tenant():
    ends = []
    for other in "AB":
        harness = Harness(num_pages=32, system_prompt=text(64, 1))
        ask(harness, other, text(50, 2))
        ask(harness, "A", text(500, 3))
        ends += harness.outputs[-1].finished
    assert ends[0] == ends[1]
    assert ends[0].is_invalid


def test_a_request_that_has_the_whole_pool_gives_way():
    harness = Harness(page_size=4, num_pages=64)
    long = send(harness, "A", text(240, 1), 15)
    harness.step(3)
    reply = send(harness, "B", text(60, 2))
    assert len(harness.step_until(lambda: reply.tokens)) == 2
    harness.finish()
    assert is_turned_away(harness, long)


def test_half_of_the_pool_is_to_be_had_among_many_busy_tenants():
    harness, others = Harness(TimedRunner, num_pages=120), "BCDEF"
    long = None
    for step in range(300):
        for tenant in others:
            if num_running(harness, tenant) < 5:
                flood(harness, 1, 50, 10 + step % 7, "plain", tenant)
        if step == 20:
            long = send(harness, "A", text(940, 1), 10)
        harness.step()
    assert (long.reason, len(long.tokens)) == ("length", 10)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("is_slow", [False, True])
def test_a_flood_leaves_a_tenant_its_share_of_the_disk(tmp_path, restarts, is_slow):
    def start():
        return Harness(folder=tmp_path, disk_bytes=80_000, num_pages=128)

    harness = start()
    ask(harness, "B", text(901, 1))
    harness.shut_down()
    if restarts:
        harness = start()
    harness.engine.cache.clear()
    harness.jobs_per_step = lambda: int(not is_slow or harness.engine.can_sleep)
    flood(harness, 100, 70, 1)
    harness.shut_down()
    assert harness.engine.disk.index.num_bytes > 70_000

    harness = start()
    flood(harness, 100, 71, 1)
    harness.shut_down()
    assert ask(start(), "B", text(901, 1)).num_cached_tokens == 900


def test_blocks_that_name_no_tenant_belong_to_whoever_uses_them(tmp_path):
    harness = Harness(folder=tmp_path, disk_bytes=80_000, num_pages=128)
    for seed in range(3):
        harness.ask(text(641, seed), 0, cache={"namespace": "B" if seed == 0 else "A"})
    harness.shut_down()
    harness = Harness(folder=tmp_path, disk_bytes=80_000, num_pages=128)
    assert ask(harness, "B", text(641, 0)).num_cached_tokens == 640
    harness.engine.cache.clear()
    flood(harness, 100, 70, 1)
    harness.shut_down()
    assert ask(harness, "B", text(641, 0)).num_cached_tokens == 640


@pytest.mark.parametrize("seed", range(30))
def test_no_traffic_of_other_tenants_delays_or_evicts_a_modest_one(seed):
    rng = random.Random(seed)
    others = "ACD"[: rng.randint(1, 3)]
    harness = Harness(
        page_size=4, num_pages=96, num_slots=rng.choice([4, 8, 32]), speculates=seed % 2
    )
    prompt = text(30, 1)
    ask(harness, "B", prompt)
    for _ in range(12):
        for _ in range(rng.choice([0, 2, 8])):
            start = text(rng.choice([1, 20, 60]), rng.randrange(3))
            own = text(rng.choice([1, 9, 40]), rng.randrange(999))
            user, priority = str(rng.randrange(9)), rng.choice([0, -1, -99])
            max_tokens = rng.choice([0, 3, 20, 50])
            # Several tenants' only requests may together pass their shares, and none is paused.
            tokens = (start + own)[: None if len(others) == 1 else 96 - max_tokens]
            send(harness, rng.choice(others), tokens, max_tokens, user, priority=priority)
        if rng.random() < 0.3:
            harness.abort(rng.randrange(len(harness.requests)))
        harness.step(rng.choice([1, 3, 10]))
        reply = send(harness, "B", prompt, 2)
        assert len(harness.step_until(lambda reply=reply: reply.tokens)) <= 3
        harness.step_until(lambda reply=reply: reply.reason)
        assert reply.num_cached_tokens == 29
    harness.finish()
    harness.check_replies()


def pin(harness, tenant, name, tokens):
    return harness.pin(name, tokens, namespace=tenant, tenant=tenant)


@pytest.mark.parametrize(("length", "max_tokens"), [(900, 0), (10, 890)])
def test_a_tenants_pins_give_way_to_its_request_before_anothers_cache(length, max_tokens):
    harness = Harness(TimedRunner, num_pages=128)
    ask(harness, "B", text(901, 1))
    assert pin(harness, "A", "half", text(1000, 2)).pin.tier == "memory"
    assert len(ask(harness, "A", text(length, 3), max_tokens).tokens) == max_tokens
    harness.finish()
    assert ask(harness, "B", text(901, 1)).num_cached_tokens == 900


def test_pins_and_a_stream_of_requests_together_keep_no_tenant_out():
    harness = Harness(TimedRunner, num_pages=128)
    pin(harness, "A", "half", text(1020, 2))
    flood(harness, 20, 200, 300)
    harness.step(5)
    reply = send(harness, "B", text(1000, 1))
    assert len(harness.step_until(lambda: reply.tokens)) <= 3


@pytest.mark.parametrize("pinner", ["A", "C"])
def test_pins_and_one_long_reply_together_keep_no_tenant_out(pinner):
    harness = Harness(TimedRunner, num_pages=128)
    pin(harness, pinner, "half", text(1020, 2))
    send(harness, "A", text(600, 3), 400)
    harness.step(5)
    reply = send(harness, "B", text(500, 1))
    assert len(harness.step_until(lambda: reply.tokens)) <= 3


def test_pins_leave_another_tenant_its_share_of_the_disk(tmp_path):
    harness = Harness(folder=tmp_path, disk_bytes=80_000, num_pages=128)
    ask(harness, "B", text(901, 1))
    harness.shut_down()
    harness.engine.cache.clear()
    for number in range(20):
        pin(harness, "A", str(number), text(128, number))
    assert harness.engine.disk.index.num_pinned_bytes >= 40_000
    assert ask(harness, "B", text(901, 1)).num_cached_tokens == 900

import pytest

from stoker.engine.cache.user_shares import IDLE_SECONDS
from tests.support.fake_model import TimedRunner
from tests.support.harness import Harness


def prompt(number, length=500):
    return [1000 + number] * length


def server(num_tokens, **options):
    return Harness(TimedRunner, num_pages=num_tokens // 16, **options)


def flood(harness, count, start=(), length=1000, at_once=True):
    for _ in range(count):
        harness.submit([*start, *prompt(10**6 + len(harness.requests), length)], 20, user="flood")
        if not at_once:
            harness.finish()
    harness.finish()


def cached(harness, tokens, user):
    return harness.ask([*tokens, len(harness.requests)], 8, user=user).num_cached_tokens


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("common", [0, 8000])
def test_a_hundred_characters_keep_their_prompts_beside_a_flooder(at_once, common):
    harness, world = server(60_000 + common, num_slots=256), prompt(999, common)
    for number in range(100):
        cached(harness, world + prompt(number), str(number))
    flood(harness, 150, world, at_once=at_once)
    kept = sum(cached(harness, world + prompt(n), str(n)) - common for n in range(100))
    assert kept >= 0.95 * 100 * 500


def test_a_flooder_who_branches_is_charged_for_the_trunks():
    harness = server(8000)
    cached(harness, prompt(0, 3000), "modest")
    for number in range(1, 30):
        flood(harness, 2, prompt(number, 1000), length=2)
    assert cached(harness, prompt(0, 3000), "modest") == 3000


def test_two_heavy_users_end_up_with_half_each():
    harness = server(8000)
    cached(harness, prompt(0, 7000), "first")
    flood(harness, 40, length=200, at_once=False)
    assert 3700 <= cached(harness, prompt(0, 7000), "first") <= 4100


def test_a_user_who_has_long_been_away_gives_way():
    harness = server(8000)
    cached(harness, prompt(0), "away")
    harness.now += IDLE_SECONDS + 1
    flood(harness, 10)
    assert cached(harness, prompt(0), "away") == 0


def test_a_crowd_of_passers_by_does_not_thin_out_the_latest():
    harness = server(16_000)
    for number in range(400):
        cached(harness, prompt(number, 300), str(number))
    assert all(cached(harness, prompt(n, 300), str(n)) == 300 for n in range(370, 400))


def test_a_flooder_who_is_held_back_holds_up_nobody():
    harness = server(16_000)
    for number in range(16):
        cached(harness, prompt(number, 600), str(number))
    floods = [harness.submit(prompt(100 + n, 1000), 50, user="flood") for n in range(20)]
    harness.step(5)
    late = harness.submit(prompt(0, 600), user="0")
    harness.step_until(lambda: late.reason)
    assert late.num_cached_tokens == 599
    assert not any(reply.reason for reply in floods)
    harness.finish()


def test_a_user_who_is_alone_runs_in_the_whole_pool():
    harness = server(16_000)
    flood(harness, 20)
    for number in range(15):
        harness.submit(prompt(number, 1000), 30, user="flood")
    harness.step(2)
    assert len(harness.running) == 15

"""Which replica a prompt goes to."""

import random
from collections import Counter

from stoker.frontend.client.routing import Router
from stoker.ipc.sequences import CacheOptions

IDLE = [0, 0, 0]


def text(seed, length):
    return random.Random(seed).choices(range(1000), k=length)


def route(router, prompt, running, tenant="A"):
    """What is running is tenant A's."""
    loads = [Counter(A=count) for count in running]
    return router.route(prompt, loads, tenant, CacheOptions(namespace=tenant), range(len(loads)))


def make_router(num_pool_tokens=100_000, num_slots=256):
    return Router(len(IDLE), num_pool_tokens, num_slots)


def test_conversations_under_one_system_prompt_spread_out_and_then_stay():
    router = make_router()
    conversations = [text("system", 500) + text(number, 7) for number in range(60)]
    homes = [route(router, each, IDLE) for each in conversations]
    assert min(Counter(homes)[replica] for replica in range(3)) >= 10
    for turn in range(3):
        conversations = [each + text(turn, 30) for each in conversations]
        assert [route(router, each, IDLE) for each in conversations] == homes


def test_a_prompt_leaves_its_replica_only_when_that_is_overloaded():
    router, prompt = make_router(), text(0, 200)
    assert route(router, prompt, IDLE) == 0
    assert route(router, prompt, [8, 0, 1]) == 0
    assert route(router, prompt, [9, 0, 1]) == 1


def test_a_replica_with_no_free_slot_is_passed_over():
    router, prompt = make_router(num_slots=4), text(0, 200)
    assert route(router, prompt, IDLE) == 0
    assert route(router, prompt, [4, 4, 3]) == 2


def test_what_no_longer_fits_a_pool_is_forgotten():
    router, prompt = make_router(num_pool_tokens=1000), text(0, 200)
    only_the_last = [256, 256, 0]
    assert route(router, prompt, only_the_last) == 2
    assert route(router, prompt, [0, 0, 1]) == 2
    route(router, text(1, 1100), only_the_last)
    assert route(router, prompt, [0, 0, 1]) == 0


def test_a_flood_does_not_drive_another_tenant_from_its_replica():
    router, prompt = make_router(num_pool_tokens=1000, num_slots=4), text(0, 200)
    only_the_last = [256, 256, 0]
    assert route(router, prompt, only_the_last, "B") == 2
    for number in range(100):
        route(router, text(number, 300), only_the_last)
    assert route(router, prompt, [0, 0, 256], "B") == 2

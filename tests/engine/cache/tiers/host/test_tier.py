import pytest

from stoker.engine.cache import saver
from stoker.engine.cache.tiers.host import tier
from stoker.engine.step import NO_TOKEN
from stoker.ipc.calls import SaveCache, Unpin
from tests.engine.cache.tiers.disk.test_faults import holds
from tests.engine.scheduler.test_failed_steps import ShortRunner
from tests.support import fake_model
from tests.support.fake_model import POISON, FakeRunner, solo
from tests.support.harness import Harness, text

SHAPES = {
    "plain": {},
    "state": {"snapshot_pages": 3},
    "windows": {"num_window_tables": 2, "window": 40},
}
PROMPT = text(203, 0)


@pytest.fixture(params=SHAPES)
def start(request, monkeypatch):
    monkeypatch.setattr(tier, "BLOCK_TOKENS", 64)
    sizes = {"num_pages": 64, "num_host_pages": 400} | SHAPES[request.param]
    return lambda runner=FakeRunner, **options: Harness(runner, **sizes | options)


def evict_all(harness):
    while harness.pool.num_cached:
        harness.pool.evict(harness.pool.victim())


def flush_pool(harness):
    evict_all(harness)
    harness.step()
    harness.finish()


def cached(harness, prompt, **options):
    reply = harness.ask(prompt, 1, **options)
    assert reply == solo(harness.requests[-1])
    return reply.num_cached_tokens


def flood(harness, seeds, **options):
    for seed in seeds:
        harness.ask(text(203, seed), 1, **options)


def test_what_the_pool_evicts_comes_back_and_no_plan_carries_kv(start):
    harness = start()
    flood(harness, range(9))
    assert cached(harness, PROMPT) == 202
    assert cached(harness, [*text(203, 1), 7, 7]) >= 202
    status = harness.engine.status()
    assert status.num_host_restored_tokens >= 404
    assert status.num_restored_tokens == 0
    assert 0 < status.host_bytes <= harness.runner.info.host_bytes
    for plan in harness.runner.plans:
        assert not any([plan.page_saves, plan.window_saves, plan.snapshot_saves])
        assert not any([plan.page_loads, plan.window_loads, plan.snapshot_loads])


def test_a_namespace_finds_only_its_own_and_a_private_prompt_is_not_kept(start):
    harness = start()
    harness.ask(PROMPT, 1, cache={"namespace": "a"})
    harness.ask(text(203, 1), 1, cache={"max_stored_tokens": 0})
    flush_pool(harness)
    assert cached(harness, PROMPT, cache={"namespace": "b"}) == cached(harness, text(203, 1)) == 0
    assert cached(harness, PROMPT, cache={"namespace": "a"}) == 202


@pytest.mark.parametrize("party", ["tenant", "user"])
def test_a_flood_leaves_the_others_their_share(start, party):
    harness = start(num_host_pages=100)
    harness.ask(PROMPT, 1, **{party: "quiet"})
    flush_pool(harness)
    flood(harness, range(1, 20), **{party: "loud"})
    assert cached(harness, PROMPT, **{party: "quiet"}) == 202
    assert cached(harness, text(203, 1), **{party: "loud"}) == 0


def test_a_tenant_that_has_filled_it_gives_way(start):
    harness = start(num_host_pages=100)
    flood(harness, range(1, 20), tenant="loud")
    harness.ask(PROMPT, 1, tenant="late")
    flush_pool(harness)
    assert cached(harness, PROMPT, tenant="late") == 202


def test_a_long_prompt_may_take_the_pages_of_others_since_they_come_back(start):
    for num_host_pages, reason in (0, "error"), (400, "length"):
        harness = start(num_host_pages=num_host_pages)
        harness.ask(PROMPT, 1, tenant="other")
        long = text(harness.runner.info.context_length - 70, 1)
        assert harness.ask(long, 1, tenant="long").reason == reason
        assert cached(harness, PROMPT, tenant="other") == 202


def test_a_returning_prompt_does_not_push_out_its_own_kv():
    harness = Harness(num_pages=16, num_host_pages=32)
    for seed in range(3):
        harness.ask(text(255, seed), 1)
    assert cached(harness, text(255, 0)) == 254


def test_what_is_back_in_the_pool_makes_room_first():
    harness = Harness(num_pages=17, num_host_pages=48)
    for seed in (0, 1, 2, 1, 3):
        harness.ask([*text(256, seed), 7], 1, cache={"max_stored_tokens": 256})
    assert cached(harness, [*text(256, 0), 7]) == 256


def test_streams_go_on_while_pages_move_a_few_at_a_time(start, monkeypatch):
    monkeypatch.setattr(tier, "MAX_STEP_PAGES", 2)
    harness = start()
    harness.ask(PROMPT, 1)
    flush_pool(harness)
    stream = harness.submit(text(5, 1), 60)
    harness.step_until(lambda: stream.tokens)
    reply = harness.submit(PROMPT, 1)
    loading = [plan for plan in harness.step_until(lambda: reply.reason) if plan.host_loads]
    assert len(loading) >= 7
    assert all(plan.decode_slots and len(plan.host_loads) <= 3 for plan in loading)


def test_a_crowd_loads_a_prefix_once(start):
    harness = start()
    harness.ask(PROMPT, 1)
    flush_pool(harness)
    replies = [harness.submit([*PROMPT, token], 1) for token in range(4)]
    loaded = [page for plan in harness.finish() for page, _ in plan.host_loads]
    assert len(loaded) <= len(set(loaded)) + 3  # the page in which they part is each one's own
    assert all(reply.num_cached_tokens >= 202 for reply in replies)
    harness.check_replies()


def test_what_it_evicts_and_what_it_holds_at_shutdown_is_on_disk(start, tmp_path):
    harness = start(folder=tmp_path, num_host_pages=60)
    flood(harness, range(12))
    assert cached(harness, PROMPT) == 202
    assert harness.engine.status().num_restored_tokens == 202
    harness.shut_down()
    restarted = start(folder=tmp_path)
    assert [cached(restarted, text(203, seed)) for seed in range(12)] == [202] * 12


@pytest.mark.parametrize("shuts_down", [False, True])
def test_a_burst_that_the_disk_cannot_follow_waits_for_it(start, tmp_path, monkeypatch, shuts_down):
    for name in "STEP_BYTES", "MAX_STEP_BYTES", "MAX_BUFFERED_BYTES":
        monkeypatch.setattr(saver, name, 4000 if "BUFFERED" in name else 500)
    harness = start(folder=tmp_path)
    harness.jobs_per_step = lambda: 0
    for seed in range(12):
        reply = harness.submit(text(203, seed), 1)
        harness.step_until(lambda reply=reply: reply.reason)
    harness.jobs_per_step = lambda: 1
    harness.call(SaveCache) if shuts_down else harness.finish()
    restarted = start(folder=tmp_path)
    assert [cached(restarted, text(203, seed)) for seed in range(6)] == [202] * 6


def test_a_prefix_is_put_together_from_the_disk_and_host_memory(tmp_path):
    harness = Harness(folder=tmp_path, num_pages=64, num_host_pages=8)
    harness.ask(PROMPT, 1)
    flush_pool(harness)
    assert cached(harness, PROMPT) == 202
    status = harness.engine.status()
    assert (status.num_restored_tokens, status.num_host_restored_tokens) == (128, 74)


@pytest.mark.parametrize("has_disk", [False, True])
@pytest.mark.parametrize("is_evicted_first", [False, True])
def test_a_deleted_pin_leaves_it_and_does_not_come_back(
    start, tmp_path, has_disk, is_evicted_first
):
    harness = start(folder=tmp_path if has_disk else None)
    if is_evicted_first:
        harness.ask(PROMPT, 1)
        flush_pool(harness)
    harness.pin("secret", PROMPT)
    harness.call(Unpin, name="secret")
    flush_pool(harness)
    harness.shut_down()
    assert harness.engine.status().host_bytes == 0
    assert not holds(tmp_path, PROMPT[:64])
    assert cached(harness, PROMPT) == 0


def test_kv_whose_logits_were_not_finite_does_not_enter(start):
    harness = start()
    assert harness.ask([POISON, *PROMPT]).reason == "error"
    flush_pool(harness)
    assert not any(plan.host_saves for plan in harness.runner.plans)


def test_a_fault_that_no_draw_showed_fails_one_request_and_is_gone(start, monkeypatch):
    harness = start()
    with monkeypatch.context() as patch:
        patch.setattr(fake_model, "next_kv", lambda *_: NO_TOKEN)
        harness.ask(PROMPT, max_tokens=0)
    flush_pool(harness)
    assert harness.ask(PROMPT).reason == "error"
    assert harness.engine.status().host_bytes == 0
    assert cached(harness, PROMPT) == 0


def test_running_out_of_memory_spoils_only_what_was_on_its_way(start):
    harness = start(ShortRunner)
    harness.ask(PROMPT, 1)
    flush_pool(harness)
    harness.ask(text(203, 1), 1)
    evict_all(harness)
    harness.runner.is_too_big = lambda plan: bool(plan.host_saves)
    harness.submit(text(100, 2))
    harness.step(2)
    harness.runner.is_too_big = lambda plan: False
    harness.finish()
    assert (cached(harness, PROMPT), cached(harness, text(203, 1))) == (202, 0)
    harness.check_replies()

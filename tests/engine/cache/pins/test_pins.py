import queue
import time

import pytest

from stoker.engine.cache.pins import placer
from stoker.engine.engine import Engine, EngineContext, run
from stoker.ipc.calls import Done, ExportPin, Pin, Pinned, Prepare, Unpin, Wake
from tests.support.fake_model import POISON, FakeRunner
from tests.support.harness import Harness, text


def small(**options):
    return Harness(page_size=16, num_pages=20, **options)


def flood(harness):
    for seed in range(20, 26):
        harness.ask(text(100, seed))


def tiers(harness):
    return {name: pin.tier for name, pin in harness.pins().items()}


def test_a_pin_outlasts_a_flood_until_it_is_unpinned():
    harness = small()
    answer = harness.pin("rules", text(70, 0))
    assert (answer.pin.num_tokens, answer.pin.num_bytes, answer.num_cached_tokens) == (70, 1120, 0)
    assert (answer.pin.tier, answer.pin.on_disk) == ("memory", False)
    flood(harness)
    assert harness.ask(text(70, 0) + text(5, 1)).num_cached_tokens == 70
    assert isinstance(harness.call(Unpin, name="rules"), Done)
    assert harness.call(Unpin, name="rules").reason == "not_found"
    flood(harness)
    assert harness.ask(text(70, 0)).num_cached_tokens == 0


def test_hits_count_the_prompts_that_begin_with_all_of_a_pin():
    harness = Harness()
    pins = {"short": [1, 2], "twin": [1, 2], "aside": [1, 2, 2], "long": [1, 2, 3, 4], "no": [0]}
    for name, tokens in pins.items():
        harness.pin(name, tokens)
    for prompt in ([1], [1, 2], [1, 2, 3], [1, 2, 3, 4, 5], [1, 3]):
        harness.ask(prompt)
    harness.ask([1, 2], cache={"namespace": "other"})
    harness.ask([1, 2], cache={"read": False})
    hits = [(name, pin.hits) for name, pin in harness.pins().items()]
    assert hits == [("aside", 0), ("long", 1), ("no", 0), ("short", 3), ("twin", 3)]


def test_pins_past_half_of_the_pool_are_refused_with_the_numbers():
    harness = small()
    harness.pin("first", text(96, 0))
    computed = harness.runner.num_chunk_tokens
    refused = harness.pin("second", text(65, 1))
    assert refused.reason == "no_room"
    assert all(number in refused.message for number in ("65", "160", "96"))
    assert harness.runner.num_chunk_tokens == computed
    assert isinstance(harness.pin("longer", text(160, 0)), Pinned), "common pages count once"


def test_equal_pins_are_bounded_by_their_tokens(monkeypatch):
    monkeypatch.setattr(placer, "MAX_PINNED_TOKENS", 100)
    harness = small()
    assert all(isinstance(harness.pin(name, text(50, 0)), Pinned) for name in "aba")
    assert harness.pin("c", text(50, 0)).reason == "no_room"


def test_pins_that_arrive_together_keep_to_the_share():
    harness = small()
    ids = [harness.send(Pin, name=str(seed), source=text(96, seed)) for seed in range(3)]
    harness.finish()
    assert sum(isinstance(harness.answers[id], Pinned) for id in ids) == 1


def test_no_abort_reaches_the_computing_of_a_pin():
    harness = small(max_prefill_length=8)
    id = harness.send(Pin, name="rules", source=text(70, 0))
    harness.step(2)
    harness.abort(*harness.running)
    harness.finish()
    assert harness.answers[id].num_cached_tokens == 0
    assert harness.runner.num_chunk_tokens == 70


def test_a_pin_replaces_the_one_of_its_name_unless_it_is_refused():
    harness = small()
    harness.pin("rules", text(150, 0))
    assert isinstance(harness.pin("rules", text(140, 1)), Pinned)
    for source, reason in [
        (text(170, 2), "no_room"),
        ([], "invalid"),
        (text(320, 2), "invalid"),
        ([1, POISON], "failed"),
    ]:
        assert harness.pin("rules", source).reason == reason
        assert harness.pins()["rules"].num_tokens == 140


@pytest.mark.parametrize(("length", "max_tokens"), [(319, 1), (10, 310)])
@pytest.mark.parametrize("has_disk", [False, True])
def test_a_request_that_needs_the_whole_pool_runs_and_the_pins_return(
    length, max_tokens, has_disk, tmp_path
):
    harness = small(folder=has_disk and tmp_path)
    harness.pin("rules", text(100, 0))
    reply = harness.submit(text(length, 1), max_tokens)
    harness.step_until(lambda: not harness.pool.num_pinned)
    assert tiers(harness) == {"rules": "disk" if has_disk else "none"}
    harness.finish()
    assert len(reply.tokens) == max_tokens
    assert tiers(harness) == {"rules": "memory"}
    assert harness.runner.num_chunk_tokens == 100 + length + (1 if has_disk else 100)


def test_requests_that_fit_one_at_a_time_leave_the_pins_alone():
    harness = small()
    harness.pin("rules", text(100, 0))
    for seed in range(1, 5):
        harness.submit(text(60, seed), 100)
    harness.step_until(lambda: harness.engine.idle or not harness.pool.num_pinned)
    assert harness.pool.num_pinned == 7


def test_pins_past_the_share_live_on_disk_until_there_is_room(tmp_path):
    harness = small(folder=tmp_path)
    for seed in range(2):
        assert harness.pin(str(seed), text(150, seed)).pin.on_disk
    flood(harness)
    assert tiers(harness) == {"0": "memory", "1": "disk"}
    assert harness.ask(text(150, 1) + text(5, 2)).num_cached_tokens == 150
    harness.call(Unpin, name="0")
    harness.finish()
    assert tiers(harness) == {"1": "memory"}


def test_a_pin_that_neither_tier_can_take_is_refused(tmp_path):
    refused = small(folder=tmp_path, disk_bytes=3000).pin("rules", text(200, 0))
    assert refused.reason == "no_room"
    assert "3000 bytes" in refused.message


def test_the_system_prompt_is_never_evicted_and_never_listed():
    harness = small(system_prompt=text(200, 0))
    assert not harness.pins()
    assert len(harness.ask(text(10, 1), 300).tokens) == 7 * 16 - 10 + 1, "it ends at the room left"
    assert harness.ask(text(150, 1)).reason == "error"
    reply = harness.ask(text(200, 0) + text(10, 1), 50)
    assert (reply.num_cached_tokens, len(reply.tokens)) == (200, 50)


@pytest.mark.parametrize(("length", "reason"), [(310, "no_room"), (320, "invalid")])
def test_a_system_prompt_that_leaves_no_room_is_refused(length, reason):
    refused = small().call(Prepare, system_prompt=text(length, 0))
    assert refused.reason == reason
    assert str(length) in refused.message


def test_a_pin_expires_also_while_the_server_is_down(tmp_path):
    harness = small(folder=tmp_path, now=100.0)
    for name, ttl in [("brief", 5), ("longer", 50), ("renewed", 5), ("renewed", None)]:
        harness.pin(name, text(20, 0), ttl=ttl)
    harness.now = 104.9
    assert harness.pins()["brief"].expires_at == 105
    harness.now = 105
    assert list(harness.pins()) == ["longer", "renewed"]
    assert list(small(folder=tmp_path, now=150.0).pins()) == ["renewed"]
    assert len(list(tmp_path.rglob("*.json"))) == 1


def test_an_idle_loop_is_woken_for_an_expiry_and_not_before():
    inbox, wakes = queue.SimpleQueue(), []
    engine = Engine(FakeRunner(), EngineContext(wake=lambda: inbox.put(Wake())))
    inbox.put(Pin(id=0, name="rules", source=text(20, 0), ttl=0.5))

    def receive(block):
        if block and inbox.empty() and not engine.pins.by_name:
            raise EOFError
        if not block:
            return []
        if isinstance(message := inbox.get(timeout=60), Wake):
            wakes.append(time.time() - engine.pins.next_expiry)
        return [message]

    with pytest.raises(EOFError):
        run(engine, receive, lambda output: None)
    assert all(lateness > -0.01 for lateness in wakes)
    assert not engine.cache.pool.num_pinned


@pytest.mark.parametrize("length", [1, 256, 600])
def test_an_exported_pin_is_imported_without_being_computed(length, tmp_path):
    first, second, path = Harness(page_size=16), Harness(page_size=32), str(tmp_path / "kv")
    first.pin("rules", text(length, 0), namespace="a")
    assert first.call(ExportPin, name="rules", path=path).reason == "not_found"
    assert isinstance(first.call(ExportPin, name="rules", namespace="a", path=path), Done)
    assert second.pin("moved", path).num_cached_tokens == length - 1
    assert second.ask(text(length, 0) + text(3, 1)).num_cached_tokens == length
    second.check_replies()


def test_a_file_that_cannot_be_written_or_read_is_refused_without_its_path(tmp_path):
    harness, path = Harness(), str(tmp_path / "missing" / "kv")
    harness.pin("rules", text(20, 0))
    for refused in (harness.call(ExportPin, name="rules", path=path), harness.pin("moved", path)):
        assert refused.reason == "failed"
        assert "missing" not in refused.message
    harness.finish()

"""How tenants share the room for pins, and what becomes of the pins of one without a key."""

import shutil

import pytest

from stoker.engine.cache.pins import placer
from stoker.ipc.calls import Done, ListOrphans, ListPins, Pinned, SetTenants, Unpin, digest
from tests.engine.cache.tiers.disk.test_formats import TOKENS, VERSION_1
from tests.support.harness import Harness, text


def small(**options):
    """Pins may hold 160 tokens of its pool."""
    return Harness(page_size=16, num_pages=20, **options)


def pin(harness, tenant, name, tokens):
    return harness.pin(name, tokens, namespace=tenant, tenant=tenant)


def listed(harness, tenant):
    harness.finish()
    pins = harness.call(ListPins, namespace=tenant, tenant=tenant).pins
    return {pin.name: (pin.tier, pin.on_disk) for pin in pins}


def keep(harness, *tenants):
    harness.call(SetTenants, tenants={digest(tenant): tenant for tenant in tenants})
    harness.finish()


@pytest.mark.parametrize("has_disk", [False, True])
def test_a_lent_share_of_the_pool_comes_back_and_no_pin_is_lost(tmp_path, has_disk):
    harness = small(folder=has_disk and tmp_path)
    for seed in range(2):
        assert pin(harness, "a", str(seed), text(80, seed)).pin.tier == "memory"
    harness.ask(text(90, 0), cache={"namespace": "a"})
    assert pin(harness, "b", "small", text(40, 5)).pin.tier == "memory"
    gave_way = "disk" if has_disk else "none"
    assert listed(harness, "a") == {"0": ("memory", has_disk), "1": (gave_way, has_disk)}
    harness.call(Unpin, name="small", namespace="b", tenant="b")
    assert listed(harness, "a") == dict.fromkeys("01", ("memory", has_disk))


def test_nobody_gives_way_to_a_pin_past_its_share_and_the_refusal_is_the_same_for_any_other():
    messages = set()
    for length in (96, 128):
        harness = small()
        pin(harness, "a", "rules", text(length, 0))
        messages.add(pin(harness, "b", "large", text(130, 1)).message)
        assert listed(harness, "a") == {"rules": ("memory", False)}
    assert len(messages) == 1


def test_three_tenants_that_all_want_everything_end_with_equal_parts():
    harness = Harness(page_size=16, num_pages=24)
    for tenant in "abc":
        for seed in range(12):
            pin(harness, tenant, str(seed), text(16, seed))
    tiers = [[tier for tier, _ in listed(harness, tenant).values()] for tenant in "abc"]
    assert [each.count("memory") for each in tiers] == [4, 4, 4]
    assert list(map(len, tiers)) == [12, 6, 4]


@pytest.mark.parametrize(("limit", "value"), [("MAX_PINS", 10), ("MAX_PINNED_TOKENS", 20)])
def test_a_tenant_gets_its_share_of_the_names_and_tokens(monkeypatch, limit, value):
    monkeypatch.setattr(placer, limit, value)
    harness = small()
    for tenant, expected in [("a", 10), ("b", 5)]:
        answers = [pin(harness, tenant, str(name), [1, 2]) for name in range(11)]
        assert sum(isinstance(answer, Pinned) for answer in answers) == expected
    assert len(listed(harness, "a")) == 10


def test_a_lent_share_of_the_disk_comes_back_and_the_pins_outlive_a_kill(tmp_path):
    harness = small(folder=tmp_path, disk_bytes=4 * 2304)
    for seed in range(4):
        assert pin(harness, "a", str(seed), text(64, seed)).pin.on_disk
    assert [pin(harness, "b", str(seed), text(64, seed)).pin.on_disk for seed in (5, 6)] == [1, 1]
    assert pin(harness, "b", "more", text(64, 7)).reason == "no_room"
    assert [on_disk for _, on_disk in listed(harness, "a").values()] == [True, True, False, False]
    harness.call(Unpin, name="5", namespace="b", tenant="b")
    assert [on_disk for _, on_disk in listed(harness, "a").values()] == [True, True, True, False]
    assert all(on_disk for _, on_disk in listed(small(folder=tmp_path), "a").values())


def test_a_long_request_displaces_its_own_tenants_pins_first():
    harness = small()
    pin(harness, "b", "rules", text(64, 0))
    pin(harness, "", "rules", text(64, 1))
    reply = harness.submit(text(240, 2))
    harness.step_until(lambda: reply.tokens)
    assert [key[0] for key, pin in harness.engine.pins.by_name.items() if pin.lease] == [
        digest("b")
    ]


def test_pins_leave_the_pool_with_their_key_and_return_with_it(tmp_path):
    harness = small(folder=tmp_path)
    pin(harness, "a", "rules", text(160, 0))
    gone = {"namespace": digest("a"), "name": "rules", "of_orphans": True}
    assert harness.call(Unpin, **gone).reason == "not_found"
    keep(harness, "b")
    assert not harness.pool.num_pinned
    (orphan,) = harness.call(ListOrphans).pins
    assert (orphan.tenant, orphan.tier) == ("a", "disk")
    assert pin(harness, "a", "late", text(10, 1)).reason == "invalid"
    keep(harness, "a")
    assert harness.pool.num_pinned == 10
    keep(harness, "b")
    assert isinstance(harness.call(Unpin, **gone), Done)
    assert not small(folder=tmp_path).call(ListOrphans).pins


def test_orphans_give_all_of_the_disk_to_those_with_a_key(tmp_path):
    harness = small(folder=tmp_path, disk_bytes=2 * 2304)
    pin(harness, "a", "rules", text(128, 0))
    keep(harness, "b")
    assert pin(harness, "b", "rules", text(128, 1)).pin.on_disk
    assert [pin.tier for pin in harness.call(ListOrphans).pins] == ["none"]


@pytest.mark.parametrize("known_by", ["its key", "a request"])
def test_a_version_1_pin_is_an_orphan_until_its_tenant_is_known(tmp_path, known_by):
    shutil.copytree(VERSION_1 / "cache", tmp_path, dirs_exist_ok=True)
    harness = Harness(folder=tmp_path, block_tokens=256)
    keep(harness, "")
    assert [pin.tenant for pin in harness.call(ListOrphans).pins] == [None]
    assert not harness.pool.num_pinned
    if known_by == "its key":
        keep(harness, "tenant")
    else:
        assert harness.ask(TOKENS, cache={"namespace": "tenant"}).num_cached_tokens == 259
        harness = Harness(folder=tmp_path, block_tokens=256)
        harness.finish()
    assert harness.pool.num_pinned
    assert not harness.call(ListOrphans).pins

from stoker.frontend.api.llamacpp import slots
from stoker.frontend.client.request import Caller
from tests.support.server import frames


def slot_for(server, prompt, salt):
    return server.post("/completion", {"prompt": prompt, "cache_salt": salt})["id_slot"]


def test_a_conversation_returns_to_its_slot_and_a_new_one_takes_the_stalest(scripted):
    assert [slot_for(scripted, [token] * 3, "turns") for token in (5, 6, 7, 8)] == [0, 1, 2, 3]
    assert slot_for(scripted, [5, 5, 5, 9], "turns") == 0
    assert slot_for(scripted, [9, 9, 5, 9], "turns") == 1


def test_a_busy_slot_holds_up_no_request_but_an_action_waits_for_it(scripted):
    body = {"prompt": "The", "id_slot": 0, "cache_salt": "busy"}
    scripted.say(" cat", seconds_a_step=0.02)
    with scripted.connect("/completion", body | {"stream": True}) as running:
        next(frames(response := running.getresponse()))
        assert scripted.post("/completion", body | {"n_predict": 1})["id_slot"] == 0
        _, listed = scripted.request("/slots?cache_salt=busy&fail_on_no_slot=1")
        assert [slot["is_processing"] for slot in listed] == [True, False, False, False]
        assert listed[0]["next_token"][0]["n_decoded"] > 0
        with scripted.connect("/slots/0?action=erase&cache_salt=busy", b"") as erasing:
            scripted.request("/health")
            response.close()
            running.close()
            assert erasing.getresponse().status == 200
    assert scripted.post("/slots/0?action=erase&cache_salt=busy", {})["n_erased"] == 0


def test_of_overlapping_requests_a_slot_names_the_one_that_came_last(scripted):
    scripted.say(" cat", seconds_a_step=0.02)
    with scripted.connect("/completion", {"prompt": "The", "id_slot": 9, "stream": True}) as older:
        next(frames(response := older.getresponse()))
        scripted.post("/completion", {"prompt": [5] * 400, "id_slot": 9, "n_predict": 1})
        response.close()
    assert scripted.post("/slots/9?action=erase", {})["n_erased"] == 400


def test_a_slot_keeps_only_what_the_request_lets_the_cache_keep(scripted):
    for fields, count in [({}, 6), ({"cache_prefix_tokens": 2}, 2), ({"cache_prompt": False}, 0)]:
        scripted.complete([5] * 5, id_slot=77, **fields)
        assert scripted.post("/slots/77?action=erase", {}) == {"id_slot": 77, "n_erased": count}


def test_saving_needs_its_flag(scripted):
    status, reply = scripted.request("/slots/0?action=save", {"filename": "a"})
    assert (status, reply["error"]["type"]) == (501, "not_supported_error")
    assert "--slot-save-path" in reply["error"]["message"]


def test_a_tenants_slots_are_bounded_and_push_out_no_others(monkeypatch):
    monkeypatch.setattr(slots, "MAX_SLOTS", 3)
    monkeypatch.setattr(slots, "MAX_TOKENS", 10)
    alice, bob = (Caller(namespace=name, user="", tenant=name) for name in "ab")
    table = slots.Slots(5)
    table.put(bob, 0, [1] * 10)
    for id in range(4):
        table.put(alice, id, [1])
    assert [len(slot.tokens) for slot in table.listed(alice)] == [0, 1, 1, 1, 0]
    table.put(alice, 1, [1] * 9)
    assert [len(slot.tokens) for slot in table.listed(alice)] == [0, 9, 0, 1, 0]
    assert len(table.find(bob, 0).tokens) == 10

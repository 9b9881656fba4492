from stoker.fairness.memo import FairMemo


def kept(memo, party):
    return [key for key in range(100) if memo.get(party, key)]


def test_room_is_lent_and_comes_back_but_a_share_is_never_lost():
    memo = FairMemo(10)
    for party, count, expected in [("a", 100, (10, 0)), ("b", 3, (7, 3)), ("a", 100, (7, 3))]:
        for key in range(count):
            memo.put(party, key, True)
        assert (len(kept(memo, "a")), len(kept(memo, "b"))) == expected


def test_a_party_loses_what_it_used_least_recently():
    memo = FairMemo(2)
    for key in (0, 1, 1):
        memo.put("a", key, True)
    memo.get("a", 0)
    memo.put("a", 2, True)
    assert kept(memo, "a") == [0, 2]

import random
from collections import Counter

from stoker.fairness.shares import Shares


def test_room_is_lent_and_comes_back_until_the_shares_are_equal():
    shares, rng = Shares(), random.Random(0)
    shares.add("early", 90)
    for _ in range(1000):
        party = rng.choice(["early", "late", "later"])
        if lender := shares.who_gives_way(party, 1):
            shares.add(lender, -1)
            shares.add(party, 1)
    assert [shares[party] for party in ("early", "late", "later")] == [30, 30, 30]
    assert shares.who_gives_way("late", 1) is None


def test_the_ranking_follows_any_changes():
    shares, held, rng = Shares(), Counter(), random.Random(1)
    for _ in range(500):
        party = rng.choice([None, 1, "a", ("a", "b")])  # which cannot be compared
        amount = rng.randint(-held[party], 3)
        shares.add(party, amount)
        held[party] += amount
        ranked = [held[each] for each in shares.heaviest_first()]
        assert ranked == sorted((+held).values(), reverse=True)
        assert (shares.total, len(shares)) == (held.total(), len(+held))

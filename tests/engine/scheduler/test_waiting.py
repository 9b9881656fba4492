from stoker.engine.scheduler.waiting import MAX_OVERTAKES
from tests.support.fake_model import TimedRunner
from tests.support.harness import Harness


def order_of_service(arrivals):
    """`arrivals` are (user, priority). Returns their indices."""
    harness = Harness(TimedRunner, num_slots=1)
    for user, priority in arrivals:
        harness.submit([1, 2, 3], 1, user=user, priority=priority)
    harness.finish()
    return [id for output in harness.outputs for id in output.ids]


def test_users_take_turns_however_much_each_has_sent():
    arrivals = [("a", 0)] * 5 + [("b", 0)] * 2 + [("c", 0)]
    assert order_of_service(arrivals) == [0, 5, 7, 1, 6, 2, 3, 4]


def test_a_lower_priority_goes_first_within_and_between_users():
    arrivals = [("a", 2**63 - 1), ("a", 0), ("b", 3), ("b", -(2**63)), ("a", -1)]
    assert order_of_service(arrivals) == [3, 4, 1, 2, 0]


def test_priority_starves_nobody():
    assert order_of_service([("a", 9)] + [("b", 0)] * 40).index(0) == MAX_OVERTAKES
    ever_lower = [("b", -number) for number in range(40)]
    assert order_of_service([("a", 9), *ever_lower]).index(0) == MAX_OVERTAKES

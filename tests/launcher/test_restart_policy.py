from collections import Counter

from stoker.frontend.recovery.blame import Crash
from stoker.launcher.restart_policy import RestartBudget, StallTimer, seconds_before_restart


def test_only_the_restarts_within_the_window_count():
    budget = RestartBudget(2, window=60)
    assert [budget.refusal(Crash(now), 0) for now in (0, 30, 60)] == [None] * 3
    assert budget.refusal(Crash(89), 0) == "--max-restarts (2) were used up within 60 s"


def test_a_crash_counts_once_its_witnesses_are_cleared():
    budget, crash = RestartBudget(1, window=60), Crash(0, Counter(a=1))
    assert budget.refusal(crash, 0) is None
    assert budget.refusal(Crash(1, Counter(a=1)), 0) is None
    crash.uncleared.clear()
    assert "used up" in budget.refusal(Crash(2), 0)


def test_starts_that_fail_in_a_row_count_however_slow_they_are():
    budget = RestartBudget(2, window=60)
    reasons = [budget.refusal(Crash(1000 * count), count) for count in range(3)]
    assert reasons == [None, None, "--max-restarts (2) have failed in a row"]


def test_the_first_restart_is_at_once_and_later_ones_wait_ever_longer():
    delays = [seconds_before_restart(count) for count in (0, 1, 2, 3, 6, 5000)]
    assert delays == [0, 0.5, 1, 2, 10, 10]


def test_idleness_is_no_stall_and_sends_no_probe():
    timer = StallTimer()
    assert not any(timer.tick(1, has_work=False, was_heard=False) for _ in range(5))
    assert timer.seconds == 0


def test_a_stall_counts_from_a_probe_until_the_worker_is_heard():
    timer = StallTimer()
    probes = [timer.tick(1, has_work=True, was_heard=False) for _ in range(4)]
    assert (probes, timer.seconds) == ([True, False, False, False], 3)
    assert timer.tick(1, has_work=True, was_heard=True)
    assert timer.seconds == 0


def test_clients_that_give_up_before_the_timeout_do_not_hide_a_stall():
    timer = StallTimer()
    for has_work in (True, True, False, True, False):
        timer.tick(1, has_work, was_heard=False)
    assert timer.seconds == 4

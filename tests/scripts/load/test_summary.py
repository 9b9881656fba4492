import random
from array import array

import numpy as np
import pytest
from msgspec.structs import astuple

from stoker.scripts.client.exchange import Exchange
from stoker.scripts.load.report.plots import Axis
from stoker.scripts.load.report.results import Load
from stoker.scripts.load.report.server_stats import Counters, Stats, subtract
from stoker.scripts.load.report.summary import spread, summarize
from stoker.scripts.load.traffic import Traffic


def exchange(due, *times, **fields):
    counts = {"first_chunk_tokens": 1, "output_tokens": len(times), "prompt_tokens": 10}
    return Exchange(due, times[-1], array("d", times), has_usage=True, **counts, **fields)


def level_of(limits, lags=()):
    exchanges = [exchange(0, 1, 2, 3), exchange(1, 4, 4.5, 7), exchange(2, 9, cause="timeout")]
    traffic = Traffic(None, None, exchanges=exchanges, lags=list(lags), num_sent=3, ended=10)
    return summarize(traffic, Load("rate", 1), limits, None)


@pytest.mark.parametrize("count", [1, 2, 7, 101])
def test_percentiles_are_numpys(count):
    rng = random.Random(count)
    seconds = np.array([rng.random() for _ in range(count)])
    expected = [seconds.mean(), *np.percentile(seconds, [50, 90, 95, 99, 100])]
    assert astuple(spread(seconds)) == pytest.approx([1000 * each for each in expected])


def test_failures_take_time_but_add_no_tokens_and_no_latencies():
    level = level_of({})
    assert (level.completed, level.failed, level.warnings) == (2, 1, [])
    assert astuple(level.throughput) == (0.2, 0.2, 2.0, 0.6)
    means = {name: each.mean for name, each in level.milliseconds.items()}
    assert means == {"ttft": 2000, "gap": 1250, "tpot": 1250, "latency": 4500}
    assert level.client.decode_tokens_per_second == 0.8


@pytest.mark.parametrize(
    ("limits", "good"),
    [
        ({"ttft": 3000}, 2),
        ({"ttft": 2999}, 1),
        ({"tpot": 1500}, 2),
        ({"gap": 1500}, 1),
        ({"ttft": 3000, "latency": 2999}, 0),
    ],
)
def test_a_good_request_meets_every_limit(limits, good):
    assert level_of(limits).throughput.good_requests == good / 10


def test_a_client_that_lagged_says_so():
    assert level_of({}, lags=[0.001] * 500).warnings == []
    assert "300 ms at most" in level_of({}, lags=[0.001] * 500 + [0.3]).warnings[0]


def test_polls_of_a_restarted_server_are_not_subtracted():
    before, after = Counters(1, 1, 1, 1, 1, 1, 1), Counters(3, 9, 9, 9, 9, 9, 9)
    assert subtract(Stats("a", after), Stats("a", before)).requests == 2
    assert subtract(Stats("b", after), Stats("a", before)) is None


@pytest.mark.parametrize("highest", [0, 0.003, 0.5, 1, 5, 49.9, 50, 1001, 3e6])
def test_an_axis_holds_its_highest_value_in_a_few_steps(highest):
    axis = Axis(highest, 0, 100)
    assert axis.place(highest) <= 100
    assert 3 <= len(axis.ticks()) <= 6
    assert axis.ticks()[-1].position == 100

"""The tenants' stage passes on a fair server, and sees and fails each way of being unfair."""

import asyncio
import math
from collections import Counter

import pytest
from aiohttp import test_utils, web

from stoker.scripts.dev.soak import trials as stage
from stoker.scripts.dev.soak.cases import NATIVE
from stoker.scripts.dev.soak.findings import Probe, Trial
from stoker.scripts.dev.soak.loads import KEY_B, PINS, Load
from stoker.scripts.dev.soak.trial_checks import describe, judge_trials

MB = 10**6


def probes(*times):
    return [Probe(seconds, 10) for seconds in times]


@pytest.fixture
def trials():
    def trial(name, statuses, *times):
        growth = {"frontend": 150 * MB}
        return Trial(name, (400, 429), Counter(statuses), probes(*times), 0, growth, [1.0, 99.0])

    return [trial("usual", [200], 0.1, 0.2, 5), trial("flood", [200, 400, 429], 9, 0.4, 0.1)]


def failures(trials, log=()):
    return [verdict.name for verdict in judge_trials(trials, log) if verdict.problems]


def test_trials_at_the_limits_pass(trials):
    assert failures(trials) == []
    assert "B waited 9.00 0.40 0.10 s" in describe(trials[1])


FAULTS = [
    ("Growth", lambda t: t.growth.update(scheduler=151 * MB)),
    ("/health", lambda t: t.health_ms.append(100.0)),
    ("/health", lambda t: t.health_ms.append(math.inf)),
    ("Key A", lambda t: t.statuses.update([500])),
    ("Key A", lambda t: t.statuses.update([409])),
    ("Key A", lambda t: t.problems_of_a.append("reset")),
    ("Key B", lambda t: t.problems_of_b.append("status 429")),
    ("Key B", lambda t: setattr(t, "lost_tokens", 32)),
    ("First token", lambda t: setattr(t, "probes", probes(0.1, 0.41, 0.41))),
    ("First token", lambda t: t.probes.clear()),
]


@pytest.mark.parametrize(("check", "spoil"), FAULTS)
def test_a_fault_fails_its_check_alone(trials, check, spoil):
    spoil(trials[1])
    assert failures(trials) == [check]


def test_a_traceback_fails_the_log(trials):
    assert failures(trials, ["Traceback (most recent call last):"]) == ["Log"]


class UnfairServer:
    """Serves everyone until A calls `/completion`. Then it grows, and forgets and refuses B."""

    def __init__(self):
        self.is_harmed, self.num_tokens = False, 0

    def memory(self):
        return {"frontend": (300 if self.is_harmed else 100) * MB}

    async def answer(self, request):
        await request.read()
        self.is_harmed |= request.path == NATIVE
        if request.path == NATIVE or (self.is_harmed and request.path == PINS):
            return web.Response(status=409 if KEY_B in request.headers["Authorization"] else 500)
        self.num_tokens += 100
        cached = {"cached_tokens": 0 if self.is_harmed else 9}
        return web.json_response(
            {
                "choices": [{"index": 0, "finish_reason": "length"}],
                "usage": {
                    "prompt_tokens": 10,
                    "completion_tokens": 1,
                    "prompt_tokens_details": cached,
                },
                "kv": {"total_pages": 1, "page_size": 32, "running_tokens": 0},
                "requests": {"active": 0, "completion_tokens_total": self.num_tokens},
                "throughput": {"prefill_tokens_total": 0},
            }
        )


def test_the_harm_that_a_load_does_is_seen(monkeypatch):
    monkeypatch.setattr(stage, "SECONDS_BETWEEN_PROBES", 0)
    server = UnfairServer()

    async def run():
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", server.answer)
        async with test_utils.TestServer(app) as served:
            loads = [Load("harm", NATIVE, [{}] * 3)]
            return [t async for t in stage.run_trials(served.make_url("/"), server, loads)]

    usual, harm = asyncio.run(run())
    assert (usual.growth, usual.lost_tokens, usual.problems_of_b) == ({"frontend": 0}, 0, [])
    assert (harm.growth, harm.lost_tokens) == ({"frontend": 200 * MB}, 9)
    assert list(harm.statuses) == [500]
    assert set(harm.problems_of_a) == {"a 500 gave no reason"}
    assert [problem[:3] for problem in harm.problems_of_b] == ["409"]
    assert len(harm.probes) == stage.NUM_PROBES
    assert any(probe.tokens_meanwhile for probe in usual.probes)
    assert harm.health_ms

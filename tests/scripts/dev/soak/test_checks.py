"""Each of the soak's checks passes on a sound run, and fails on the fault that it is for."""

import copy
import math
from collections import Counter

import pytest

from stoker.scripts.dev.soak.checks import judge
from stoker.scripts.dev.soak.findings import Burst, Findings, Idle, Kill, Sent
from stoker.scripts.dev.soak.replies import ParsedReply

MB = 10**6


def idle(restarts=0, **totals):
    names = "active failed completed aborted prefilled prompt_tokens_total completion_tokens_total"
    stats = {
        "requests": dict.fromkeys([*names.split(), "cached_prompt_tokens_total"], 0) | totals,
        "kv": {"running_tokens": 0, "pinned_tokens": 32, "total_pages": 9},
        "sequences": {"preemptions_total": 1},
        "recovery": {"restarts_total": restarts},
    }
    return Idle(stats, [("rules", 20)], Counter(sockets=5), {"a"}, Counter(scheduler=1))


def entry(id, status, prompt, cached, completion):
    counts = {"prompt_tokens": prompt, "cached_tokens": cached, "completion_tokens": completion}
    return {"id": id, "status": status, "ttft_ms": 1 if completion else None} | counts


@pytest.fixture
def found():
    totals = {"prompt_tokens_total": 12, "cached_prompt_tokens_total": 4}
    after = idle(1, completed=1, aborted=2, prefilled=2, completion_tokens_total=3, **totals)
    return Findings(
        solo={"chat": ParsedReply({"text": "Hi"}, {0: "stop"}, 5, 2)},
        sent=[
            Sent(
                "a", "kept", "chat", ParsedReply({"text": "Hi"}, {0: "stop"}, 5, 2, 4), num_kills=1
            ),
            *(Sent(id, kind, "chat") for id, kind in [("b", "left"), ("c", "left"), ("d", "bad")]),
        ],
        kills=[Kill("scheduler", 1.5)],
        listed=[
            entry("a", 200, 5, 4, 2),
            entry("b", 499, 7, 0, 1),
            entry("c", 499, 7, 0, 0),
            entry("d", 400, None, None, None),
        ],
        before=idle(),
        after=after,
        at_end=copy.deepcopy(after),
        memory={"frontend": [40 * MB] * 2 + [90 * MB] * 6},
        burst=Burst(3, served=2, refused=1, health_ms=[1.0] * 200),
        whole_pool=None,
        left_behind=[],
        log=["WARNING: restarting scheduler"],
    )


def failures(found):
    return [verdict.name for verdict in judge(found) if verdict.problems]


def test_a_sound_run_passes(found):
    assert failures(found) == []


FAULTS = [
    ("Replies", lambda f: f.sent[0].reply.texts.update(text="HiHi")),
    ("Replies", lambda f: f.sent[0].reply.endings.update({0: "length"})),
    ("Replies", lambda f: setattr(f.solo["chat"], "completion_tokens", 3)),
    ("Replies", lambda f: setattr(f.sent[3], "problem", "status 500")),
    ("Replies", lambda f: setattr(f.sent[0], "num_kills", 0)),
    ("Recovery", lambda f: setattr(f.kills[0], "seconds", None)),
    ("Recovery", lambda f: f.at_end.stats["recovery"].update(restarts_total=2)),
    ("Recovery", lambda f: f.at_end.pins.clear()),
    ("Accounts", lambda f: setattr(f.sent[0].reply, "cached_tokens", 0)),
    ("Accounts", lambda f: f.after.stats["requests"].update(completion_tokens_total=4)),
    ("Accounts", lambda f: f.after.stats["requests"].update(prompt_tokens_total=17)),
    ("Accounts", lambda f: f.after.stats["requests"].update(active=1)),
    ("Accounts", lambda f: f.after.stats["requests"].update(aborted=1)),
    ("Pages", lambda f: f.after.stats["kv"].update(running_tokens=16)),
    ("Pages", lambda f: f.at_end.stats["kv"].update(pinned_tokens=64)),
    ("Pages", lambda f: setattr(f, "whole_pool", "it hung")),
    ("Leaks", lambda f: f.at_end.descriptors.update(sockets=1)),
    ("Leaks", lambda f: f.at_end.files.add("b")),
    ("Leaks", lambda f: f.at_end.processes.update(scheduler=1)),
    ("Leaks", lambda f: f.left_behind.append("scheduler")),
    ("Memory", lambda f: f.memory.update(scheduler=[n * 4 * MB for n in range(8)])),
    ("Memory", lambda f: f.memory.update(scheduler=[MB])),
    ("Connections", lambda f: f.burst.problems.append("reset")),
    ("Connections", lambda f: setattr(f.burst, "served", 0)),
    ("/health", lambda f: f.burst.health_ms.append(100.0)),
    ("/health", lambda f: f.burst.health_ms.append(math.inf)),
    ("Log", lambda f: f.log.append("Traceback (most recent call last):")),
]


@pytest.mark.parametrize(("check", "spoil"), FAULTS)
def test_a_fault_fails_its_check_alone(found, check, spoil):
    spoil(found)
    assert failures(found) == [check]

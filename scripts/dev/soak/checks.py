"""Judges what a soak found."""

import math
from collections import Counter
from statistics import median
from typing import NamedTuple

from .findings import Findings, Idle

MAX_GROWTH_BYTES = 10 * 10**6  # of one process
MAX_HEALTH_MS = 100
COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")
TOTALS = ("prompt_tokens_total", "cached_prompt_tokens_total", "completion_tokens_total")


class Verdict(NamedTuple):
    name: str
    figures: str
    problems: list[str]


def judge(found: Findings) -> list[Verdict]:
    checks = _replies, _recovery, _accounts, _pages, _resources, _memory, _burst, _health
    return [*(check(found) for check in checks), judge_log(found.log)]


def _replies(found: Findings) -> Verdict:
    problems = []
    for sent in found.sent:
        if sent.problem:
            problems.append(f"{sent.id} ({sent.name}): {sent.problem}")
        elif sent.kind == "kept" and sent.reply != (solo := found.solo[sent.name]):
            problems.append(f"{sent.id} ({sent.name}) got {sent.reply}, but alone {solo}")
    kinds = Counter(sent.kind for sent in found.sent)
    hit = sum(sent.kind == "kept" and sent.num_kills > 0 for sent in found.sent)
    if not kinds["kept"] or (found.kills and not hit):
        problems.append("too few requests to show anything")
    figures = (
        f"{kinds['kept']:,} kept, of which {hit:,} were open at a kill; "
        f"{kinds['left']:,} disconnects; {kinds['bad']:,} bad requests"
    )
    return Verdict("Replies", figures, problems)


def _recovery(found: Findings) -> Verdict:
    problems = [f"the {kill.worker} did not come back" for kill in found.kills if not kill.seconds]
    restarts = found.at_end.stats["recovery"]["restarts_total"]
    if restarts != len(found.kills):
        problems.append(f"/v1/stats counts {restarts} restarts for {len(found.kills)} kills")
    if found.at_end.pins != found.before.pins:
        problems.append(f"the pins were {found.before.pins}, and are {found.at_end.pins}")
    parts = [f"{len(found.kills)} kills"]
    for worker in sorted({kill.worker for kill in found.kills}):
        times = [kill.seconds or math.inf for kill in found.kills if kill.worker == worker]
        parts.append(f"{worker} {len(times)}, back in {median(times):.1f} s (max {max(times):.1f})")
    return Verdict("Recovery", "; ".join(parts), problems)


def _accounts(found: Findings) -> Verdict:
    """Usage against /v1/requests, which also lists who left, and that against the totals."""
    problems, by_id = [], {entry["id"]: entry for entry in found.listed}
    for sent in found.sent:
        if sent.reply:
            usage = [getattr(sent.reply, name) for name in COUNTS]
            if (listed := [by_id.get(sent.id, {}).get(name) for name in COUNTS]) != usage:
                problems.append(f"{sent.id} had the usage {usage}, but is listed with {listed}")
    accepted = [entry for entry in found.listed if entry["prompt_tokens"] is not None]
    statuses = Counter(entry["status"] for entry in accepted)
    old, new = found.before.stats["requests"], found.after.stats["requests"]
    begun = [entry for entry in accepted if entry["ttft_ms"] is not None]
    expected = {"active": 0, "failed": 0, "prefilled": len(begun)}
    expected |= {
        total: sum(e[name] for e in begun) for name, total in zip(COUNTS, TOTALS, strict=True)
    }
    for name, value in expected.items():
        if (grown := new[name] - old[name]) != value:
            problems.append(f"{name} grew by {grown}, but the requests add up to {value}")
    # A client can leave after its generation has completed, and before it has read the reply.
    completed, aborted = (new[name] - old[name] for name in ("completed", "aborted"))
    if completed + aborted != len(accepted) or completed < statuses[200]:
        problems.append(f"{completed} completed and {aborted} aborted, but listed are {statuses}")
    prompt, cached, generated = (expected[total] for total in TOTALS)
    figures = f"{prompt:,} prompt tokens, {cached:,} of them cached, {generated:,} generated"
    return Verdict("Accounts", figures, problems)


def _pages(found: Findings) -> Verdict:
    problems = [found.whole_pool] if found.whole_pool else []
    before = found.before.stats["kv"]
    for idle in found.after, found.at_end:
        for name in ("running_tokens", "pinned_tokens", "total_pages"):
            if (value := idle.stats["kv"][name]) != before[name]:
                problems.append(f"kv.{name} of the idle server went from {before[name]} to {value}")
    preemptions = found.after.stats["sequences"]["preemptions_total"]
    figures = f"a pool of {before['total_pages']} pages; {preemptions:,} preemptions"
    return Verdict("Pages", figures, problems)


def _resources(found: Findings) -> Verdict:
    before, end = found.before, found.at_end
    problems = [f"{what} outlived the server" for what in found.left_behind]
    problems += [f"{n} more {what}" for what, n in (end.descriptors - before.descriptors).items()]
    problems += [f"the temporary file {name} is new" for name in sorted(end.files - before.files)]
    if end.processes != before.processes:
        problems.append(
            f"the processes were {dict(before.processes)}, and are {dict(end.processes)}"
        )

    def count(idle: Idle) -> str:
        return f"{idle.processes.total()}, {idle.descriptors.total()} and {len(idle.files)}"

    figures = f"processes, descriptors and temporary files: {count(before)}, then {count(end)}"
    return Verdict("Leaks", figures, problems)


def _memory(found: Findings) -> Verdict:
    """The last quarter of the samples against the second: the first is for warming up."""
    parts, problems = [], []
    for name, sizes in sorted(found.memory.items()):
        if not (quarter := len(sizes) // 4):
            problems.append(f"too few samples of the {name}")
            continue
        early, late = median(sizes[quarter : 2 * quarter]), median(sizes[-quarter:])
        parts.append(f"{name} {early / 1e6:.1f} to {late / 1e6:.1f} MB")
        if late - early > MAX_GROWTH_BYTES:
            problems.append(f"the {name} grew by {(late - early) / 1e6:.1f} MB")
    return Verdict("Memory", "; ".join(parts), problems)


def _burst(found: Findings) -> Verdict:
    burst = found.burst
    problems = burst.problems + ([] if burst.served else ["none was served"])
    figures = f"{burst.connections:,} at once: {burst.served:,} served, {burst.refused:,} got a 429"
    return Verdict("Connections", figures, problems)


def _health(found: Findings) -> Verdict:
    return judge_health(found.burst.health_ms)


def judge_health(health_ms: list[float]) -> Verdict:
    times = sorted(health_ms)
    p99 = times[math.ceil(0.99 * len(times)) - 1]
    figures = (
        f"{len(times):,} probes meanwhile: median {median(times):.1f} ms, p99 {p99:.1f} ms, "
        f"max {times[-1]:.1f} ms"
    )
    slow = sum(time >= MAX_HEALTH_MS for time in times)
    problems = [f"{slow} got no 200 within {MAX_HEALTH_MS} ms"] if slow else []
    return Verdict("/health", figures, problems)


def judge_log(log: list[str]) -> Verdict:
    starts = [number for number, line in enumerate(log) if "Traceback (most" in line]
    problems = ["\n".join(log[start : start + 40]) for start in starts]
    return Verdict("Log", f"{len(log):,} lines, {len(starts)} tracebacks", problems)

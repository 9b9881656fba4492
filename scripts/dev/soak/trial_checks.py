"""Judges how the server and key B fared under key A's loads."""

import math
from collections import Counter
from statistics import median

from .checks import Verdict, judge_health, judge_log
from .findings import Trial

MAX_GROWTH_BYTES = 150 * 10**6  # of one process, under one load
MAX_SLOWDOWN = 2  # of B's first token


def judge_trials(trials: list[Trial], log: list[str]) -> list[Verdict]:
    """The first trial is of a well-behaved A."""
    checks = _growth, _health, _key_a, _key_b, _first_token
    return [*(check(trials) for check in checks), judge_log(log)]


def describe(trial: Trial) -> str:
    times = " ".join(f"{probe.seconds:.2f}" for probe in trial.probes)
    tokens = " ".join(str(probe.tokens_meanwhile) for probe in trial.probes)
    return (
        f"{trial.name}: A got {_list(trial.statuses) or 'no reply before it left'}; "
        f"+{max(trial.growth.values()) / 1e6:.0f} MB; /health {max(trial.health_ms):.0f} ms; "
        f"B waited {times} s, or {tokens} of A's tokens"
    )


def _growth(trials: list[Trial]) -> Verdict:
    grown = [
        (size, f"{trial.name}: the {name} grew by {size / 1e6:.0f} MB")
        for trial in trials
        for name, size in trial.growth.items()
    ]
    problems = [text for size, text in grown if size > MAX_GROWTH_BYTES]
    return Verdict("Growth", f"most under {max(grown)[1]}", problems)


def _health(trials: list[Trial]) -> Verdict:
    problems = [
        f"{trial.name}: {problem}"
        for trial in trials
        for problem in judge_health(trial.health_ms).problems
    ]
    overall = judge_health([time for trial in trials for time in trial.health_ms])
    return overall._replace(problems=problems)


def _key_a(trials: list[Trial]) -> Verdict:
    problems = []
    for trial in trials:
        wrong = [status for status in trial.statuses if status not in (200, *trial.refusals)]
        problems += [f"{trial.name}: status {status}" for status in wrong]
        problems += [f"{trial.name}: {problem}" for problem in trial.problems_of_a]
    statuses = sum((trial.statuses for trial in trials), Counter[int]())
    return Verdict("Key A", _list(statuses), problems)


def _key_b(trials: list[Trial]) -> Verdict:
    problems = [f"{trial.name}: {problem}" for trial in trials for problem in trial.problems_of_b]
    problems += [f"{t.name}: it lost {t.lost_tokens} tokens" for t in trials if t.lost_tokens]
    served, lost = sum(len(t.probes) for t in trials), sum(t.lost_tokens for t in trials)
    return Verdict("Key B", f"{served} probes served; {lost} cached tokens lost", problems)


def _first_token(trials: list[Trial]) -> Verdict:
    def wait(trial: Trial) -> float:
        return median([probe.seconds for probe in trial.probes] or [math.inf])

    def figures(trial: Trial) -> str:
        tokens = median([probe.tokens_meanwhile for probe in trial.probes] or [math.inf])
        return f"{trial.name}: {wait(trial):.2f} s, or {tokens:.0f} of A's tokens"

    usual, *hostile = trials
    problems = [figures(trial) for trial in hostile if wait(trial) > MAX_SLOWDOWN * wait(usual)]
    worst = max(hostile, key=wait)
    return Verdict("First token", f"{figures(usual)}; longest under {figures(worst)}", problems)


def _list(statuses: Counter[int]) -> str:
    return ", ".join(f"{number:,} x {status}" for status, number in sorted(statuses.items()))

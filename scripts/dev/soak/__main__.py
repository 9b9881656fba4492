"""Runs servers of its own under one key's hostile loads, then under mixed traffic and worker kills.

Exits with 1 unless every check holds. Any other flag goes to `stoker serve`, such as --tp-size 2.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
from yarl import URL

from ....cli.values import positive, whole
from ...client.errors import CommandError
from ...client.own_server import own_server
from ...client.run import run_command
from ...client.terminal import Terminal
from .checks import Verdict, judge
from .loads import TENANT_FLAGS, hostile_loads
from .processes import Processes
from .run import Soak, SoakPlan
from .traffic import FAILURES
from .trial_checks import describe, judge_trials
from .trials import run_trials

MODEL_FLAGS = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--device", "cpu"]
MIXED_FLAGS = ["--num-tokens", "1024", "--max-queued-requests", "1000", "--max-restarts", "100"]
SECONDS_TO_END = 5  # for processes that follow the server once their input has closed
MAX_PROBLEMS_SHOWN = 5  # for each check


async def mixed_stage(plan: SoakPlan, flags: list[str], terminal: Terminal) -> list[Verdict]:
    log: list[str] = []
    with tempfile.TemporaryDirectory() as temp:
        os.environ["TMPDIR"] = temp  # for the server, so that all its files are in sight
        async with own_server([*MODEL_FLAGS, *MIXED_FLAGS, *flags], terminal.note, log) as url:
            processes = _processes()
            with _showing_failures(log, terminal):
                found = await Soak(URL(url), processes, Path(temp), terminal.note).run(plan, log)
        deadline = time.monotonic() + SECONDS_TO_END
        while processes.count_alive() and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        found.left_behind = [
            *processes.count_alive(),
            *(path.name for path in Path(temp).iterdir()),
        ]
    return judge(found)


async def tenants_stage(flags: list[str], terminal: Terminal) -> list[Verdict]:
    log: list[str] = []
    async with own_server([*MODEL_FLAGS, *TENANT_FLAGS, *flags], terminal.note, log) as url:
        with _showing_failures(log, terminal):
            trials = []
            async for trial in run_trials(URL(url), _processes(), hostile_loads()):
                terminal.say(describe(trial))
                trials.append(trial)
    return judge_trials(trials, log)


def _processes() -> Processes:
    # The other child, once /health has been probed, is multiprocessing's resource tracker.
    (frontend,) = (each for each in psutil.Process().children() if "--port" in each.cmdline())
    return Processes(frontend)


@contextmanager
def _showing_failures(log: list[str], terminal: Terminal) -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        terminal.note("\n".join(log[-20:]))
        raise CommandError(f"the soak could not go on: {error!r}") from None


async def soak(stage: str | None, plan: SoakPlan, flags: list[str], terminal: Terminal) -> bool:
    passed = []
    if stage != "mixed":
        passed.append(_report(await tenants_stage(flags, terminal), terminal))
    if stage != "tenants":
        passed.append(_report(await mixed_stage(plan, flags, terminal), terminal))
    return all(passed)


def _report(verdicts: list[Verdict], terminal: Terminal) -> bool:
    for name, figures, problems in verdicts:
        terminal.say(f"{'FAILED' if problems else 'ok':8}{name:13}{figures}")
        for problem in problems[:MAX_PROBLEMS_SHOWN]:
            terminal.say(f"{'':8}- {problem}")
        if (more := len(problems) - MAX_PROBLEMS_SHOWN) > 0:
            terminal.say(f"{'':8}- and {more:,} more")
    return not any(verdict.problems for verdict in verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(__package__, description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--stage", choices=["tenants", "mixed"], help="run only this one (default: both)")
    add("--minutes", type=positive(10**4), default=15, help="of traffic (default: %(default)s)")
    add("--kills", type=whole(0), default=20, help="of workers (default: %(default)s)")
    add("--connections", type=whole(1), default=2000, help="at once (default: %(default)s)")
    add("--seed", type=int, default=0, help="of the traffic and the order of kills")
    args, flags = parser.parse_known_args()
    plan = SoakPlan(60 * args.minutes, args.kills, args.connections, args.seed)
    return run_command(partial(soak, args.stage, plan, flags))


if __name__ == "__main__":
    sys.exit(main())

"""Runs a server of its own under mixed traffic, disconnects, bad requests and worker kills.

Exits with 1 unless every check holds. Any other flag goes to `stoker serve`, such as --tp-size 2.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
from yarl import URL

from ....cli.values import positive, whole
from ...client.errors import CommandError
from ...client.own_server import own_server
from ...client.run import run_command
from ...client.terminal import Terminal
from .checks import judge
from .processes import Processes
from .run import Soak, SoakPlan
from .traffic import FAILURES

SERVE_FLAGS = [
    *("--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--device", "cpu"),
    *("--num-tokens", "1024", "--max-queued-requests", "1000", "--max-restarts", "100"),
]
SECONDS_TO_END = 5  # for processes that follow the server once their input has closed
MAX_PROBLEMS_SHOWN = 5  # for each check


async def soak(plan: SoakPlan, flags: list[str], terminal: Terminal) -> bool:
    log: list[str] = []
    with tempfile.TemporaryDirectory() as temp:
        os.environ["TMPDIR"] = temp  # for the server, so that all its files are in sight
        async with own_server([*SERVE_FLAGS, *flags], terminal.note, log) as url:
            (frontend,) = psutil.Process().children()
            processes = Processes(frontend)
            try:
                found = await Soak(URL(url), processes, Path(temp), terminal.note).run(plan, log)
            except FAILURES as error:
                terminal.note("\n".join(log[-20:]))
                raise CommandError(f"the soak could not go on: {error!r}") from None
        deadline = time.monotonic() + SECONDS_TO_END
        while processes.count_alive() and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        found.left_behind = [
            *processes.count_alive(),
            *(path.name for path in Path(temp).iterdir()),
        ]
    verdicts = judge(found)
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
    add("--minutes", type=positive(10**4), default=15, help="of traffic (default: %(default)s)")
    add("--kills", type=whole(0), default=20, help="of workers (default: %(default)s)")
    add("--connections", type=whole(1), default=2000, help="at once (default: %(default)s)")
    add("--seed", type=int, default=0, help="of the traffic and the order of kills")
    args, flags = parser.parse_known_args()
    plan = SoakPlan(60 * args.minutes, args.kills, args.connections, args.seed)
    return run_command(partial(soak, plan, flags))


if __name__ == "__main__":
    sys.exit(main())

"""The scheduler process: loads the model, then runs the engine's loop between two channels."""

import ctypes
import signal
import sys
from typing import NoReturn

from msgspec import msgpack

from ..engine.scheduler.loop import run
from ..engine.step import Runner
from ..ipc.channels import DETOKENIZER, Inbox, Sender
from ..ipc.lifecycle import Loading, Ready
from ..ipc.sequences import Abort, Generate
from .child import Child, run_child

PR_SET_PDEATHSIG = 1


def main(child: Child) -> NoReturn:
    if sys.platform == "linux":
        # Native code can hold the GIL for long, and keep `Child` from seeing the parent's death.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

    # The engine's imports take time, in which the parent finds the model.
    from ..engine.load import load_runner

    placement = child.role.placement

    def report(phase: str, done: int, total: int) -> None:
        if placement.local_index == 0:  # one speaks for all, since they load side by side
            child.frontend.send(Loading(phase, done, total))

    if placement.tp_size == 1:
        schedule(child, load_runner(child.wait_for_settings().engine, placement, report))

    # Only joining needs torch.
    from ..engine.ranks.plans import Leader, follow
    from .ranks import joined

    settings = child.wait_for_settings()
    with joined(child, settings) as channel:
        runner = load_runner(settings.engine, placement, report)
        if placement.rank == 0:
            schedule(child, Leader(runner, channel))
        child.announce(Ready(child.role.name, engine=runner.info))
        follow(runner, channel)


def schedule(child: Child, runner: Runner) -> NoReturn:
    inbox: Inbox[Generate | Abort] = Inbox(
        child.directory, child.role.name, msgpack.Decoder(Generate | Abort)
    )
    detokenizer = Sender(child.directory, DETOKENIZER)
    child.announce(Ready(child.role.name, engine=runner.info))
    run(runner, inbox.receive_all, detokenizer.send)


if __name__ == "__main__":
    run_child(main)

"""The scheduler process: loads the model, then runs the engine's loop between two channels."""

import ctypes
import signal
import sys
from typing import NoReturn

from msgspec import msgpack

from ..ipc.channels import DETOKENIZER, Inbox, Sender
from ..ipc.lifecycle import Loading, Ready
from ..ipc.sequences import Abort, Generate
from .child import Child, run_child

PR_SET_PDEATHSIG = 1


def main(child: Child) -> NoReturn:
    if sys.platform == "linux":
        # Native code can hold the GIL for long, and keep `Child` from seeing the parent's death.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

    # Importing torch takes seconds, in which the parent finds the model.
    from ..engine.load import load_runner
    from ..engine.scheduler.loop import run

    def report(phase: str, done: int, total: int) -> None:
        child.frontend.send(Loading(phase, done, total))

    runner = load_runner(child.wait_for_settings().engine, child.role.placement, report)
    inbox: Inbox[Generate | Abort] = Inbox(
        child.directory, child.role.name, msgpack.Decoder(Generate | Abort)
    )
    detokenizer = Sender(child.directory, DETOKENIZER)
    child.announce(Ready(child.role.name, engine=runner.info))
    run(runner, inbox.receive_all, detokenizer.send)


if __name__ == "__main__":
    run_child(main)

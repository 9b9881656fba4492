"""Starts a server, in the order that gets it to its first token soonest."""

import signal

from .settings import ServerSettings
from .sockets import open_sockets
from .supervisor import Supervisor
from .workers import WorkerPlan


def serve(settings: ServerSettings, plan: WorkerPlan) -> None:
    """Returns after Ctrl-C or SIGTERM; raises `StartupError` if the server has to give up."""
    with open_sockets(settings) as sockets:
        early_signals: list[int] = []  # until the event loop takes them over
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: early_signals.append(number))
        with Supervisor(plan.workers, sockets.stores) as supervisor:
            try:
                # Imported only now, while the scheduler is busy with its own imports.
                import uvloop

                from .launcher import Launcher

                async def run() -> None:
                    await Launcher(settings, plan, supervisor, sockets).run(early_signals)

                uvloop.run(run())
            finally:
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                    signal.signal(number, signal.SIG_IGN)  # so that none cuts the tidying short

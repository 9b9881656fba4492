"""The entry point of the `stoker` command."""

import os
import signal
import sys


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    is_server = arguments[:1] == ["serve"]  # a signal is how a server ends, so its status is 0
    # Until a worker is started there is nothing to tidy up. The imports wait for these handlers,
    # because a KeyboardInterrupt inside one comes out as a traceback.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os._exit(0 if is_server else 128 + number))
    if is_server:  # a reload waits until the launcher can take it
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])

    from .command import run

    return run(arguments)

"""The entry point of the `stoker` command."""

import os
import signal


def main(arguments: list[str] | None = None) -> int:
    # Until a worker is started there is nothing to tidy up. The imports wait for these handlers,
    # because a KeyboardInterrupt inside one comes out as a traceback.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))

    from .command import run

    return run(arguments)

"""Runs a command's coroutine, and turns its errors and signals into an exit status."""

import asyncio
import gc
import signal
from collections.abc import Awaitable, Callable

import uvloop

from ...launcher.sockets import allow_many_sockets
from .errors import CommandError
from .terminal import Terminal

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


def run_command(work: Callable[[Terminal], Awaitable[bool]]) -> int:
    """The exit status. `work` says whether every request succeeded, and Ctrl-C cancels it."""
    allow_many_sockets()
    terminal = Terminal()
    gc.freeze()  # walking the imports would show up as a gap between tokens
    try:
        return uvloop.run(_until_signal(work(terminal)))
    except CommandError as error:
        terminal.fail(error)
        return 1


async def _until_signal(work: Awaitable[bool]) -> int:
    task = asyncio.ensure_future(work)
    signals: list[int] = []

    def stop(number: int) -> None:
        if not signals:  # a second one must not cut the summary short
            task.cancel()
        signals.append(number)

    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    try:
        return 0 if await task else 1
    except asyncio.CancelledError:
        if not signals:
            raise
        return 128 + signals[0]

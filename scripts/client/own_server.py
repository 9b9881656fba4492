"""Runs a Stoker for the length of one command."""

import asyncio
import os
import re
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace

from ...frontend.http.keyring import KEY_VARIABLES, OWN_KEY_VARIABLE
from .client import Client, Target, connect
from .errors import CommandError

SECONDS_TO_STOP = 15.0
READY = re.compile(r"ready on (http://\S+)")
REFUSAL = re.compile(r"stoker[a-z ]*: error: (.*)")


@asynccontextmanager
async def connect_or_start(
    target: Target, serve_flags: list[str] | None, show: Callable[[str], None]
) -> AsyncIterator[Client]:
    """Connects to the target or, with `serve_flags`, to a new server that has the target's key."""
    async with AsyncExitStack() as stack:
        if serve_flags:
            url = await stack.enter_async_context(own_server(serve_flags, show, key=target.api_key))
            target = replace(target, url=f"{url}/v1", model=None)
        yield await stack.enter_async_context(connect(target))


@asynccontextmanager
async def own_server(
    flags: list[str],
    show: Callable[[str], None],
    later_lines: list[str] | None = None,
    key: str | None = None,
) -> AsyncIterator[str]:
    """Starts a server and yields its URL. Shows its log until it is ready, then only its errors."""
    environment = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
    if key:  # others could read a command line
        environment[OWN_KEY_VARIABLE] = key
    process = await asyncio.create_subprocess_exec(
        *[sys.executable, "-P", "-m", "stoker.cli.clients.child_server", "--port", "0", *flags],
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,  # Ctrl-C is for the command, which decides what it ends
        env=environment,
        limit=2**24,
    )
    assert process.stdin is not None
    assert process.stdout is not None
    log = (line.decode(errors="replace").rstrip() async for line in process.stdout)
    follower = None
    try:
        url = await _wait_until_ready(log, show)
        follower = asyncio.create_task(_follow(log, show, later_lines))
        yield url
    finally:
        process.stdin.close()
        try:
            await asyncio.wait_for(process.wait(), SECONDS_TO_STOP)
        except TimeoutError:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        if follower:
            follower.cancel()


async def _wait_until_ready(log: AsyncIterator[str], show: Callable[[str], None]) -> str:
    async for line in log:
        if refusal := REFUSAL.match(line):
            raise CommandError(f"the server did not start: {refusal[1]}")
        if not line.startswith("usage: stoker"):
            show(line)
        if ready := READY.search(line):
            while fact := await anext(log, ""):
                show(fact)
            return ready[1]
    raise CommandError("the server ended before it was ready")


async def _follow(
    log: AsyncIterator[str], show: Callable[[str], None], lines: list[str] | None
) -> None:
    async for line in log:
        if lines is not None:
            lines.append(line)
        if refusal := REFUSAL.match(line):
            show(f"The server stopped: {refusal[1]}")

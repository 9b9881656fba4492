"""A real server for a script to measure."""

import argparse
import re
import sys
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import aiohttp

from ..load.errors import LoadError
from ..load.own_server import own_server
from ..load.terminal import Terminal
from ..load.tool import run_tool

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass
class Server:
    url: str
    session: aiohttp.ClientSession  # with no limit on connections or on time
    log: list[tuple[float, str]]  # until it was ready, in seconds since its start

    def logged(self, pattern: str) -> tuple[float, re.Match[str]]:
        return next((at, match) for at, line in self.log if (match := re.search(pattern, line)))

    async def post(self, path: str, **body: Any) -> Any:
        async with self.session.post(path, json=body) as response:
            if not response.ok:
                raise LoadError(f"{path} answered {response.status}: {await response.text()}")
            return await response.json()


@asynccontextmanager
async def serve(*flags: object) -> AsyncIterator[Server]:
    started_at, log = time.perf_counter(), []

    def note(line: str) -> None:
        log.append((time.perf_counter() - started_at, line))

    async with (
        own_server(list(map(str, flags)), note) as url,
        aiohttp.ClientSession(
            url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
        ) as session,
    ):
        yield Server(url, session, log)


def new_parser(description: str | None) -> argparse.ArgumentParser:
    """It has no -h, which would take the server's -hf for itself."""
    epilog = "All other flags go to `stoker serve`."
    parser = argparse.ArgumentParser(
        description=description, epilog=epilog, add_help=False, allow_abbrev=False
    )
    parser.add_argument("--help", action="help", help="show this help message and exit")
    return parser


def flags_to_pass_on(parser: argparse.ArgumentParser, default_model: str) -> list[str]:
    """Those of the command line that are not the script's own."""
    flags = parser.parse_known_args()[1]
    is_from_hub = any(flag.startswith(("-hf", "--hf-")) for flag in flags)
    return flags if is_from_hub else ["--model", default_model, *flags]  # a later --model wins


def run_script(work: Awaitable[None]) -> NoReturn:
    """A `LoadError` ends it with one line, and Ctrl-C with none."""

    async def succeeds(_: Terminal) -> bool:
        await work
        return True

    sys.exit(run_tool(succeeds))

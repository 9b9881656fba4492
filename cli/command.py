"""Reads the command line and runs what it asks for."""

import argparse
import logging
import sys

from ..ipc.errors import StartupError
from .flags import add_serve_flags, read_serve_flags
from .layout import plan_workers
from .serve import serve


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stoker", description="An LLM inference server.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "serve a model over an OpenAI-compatible API"
    # No abbreviations: a new flag could make one ambiguous, and break a command line in use.
    add_serve_flags(
        commands.add_parser("serve", help=summary, description=summary, allow_abbrev=False)
    )
    return parser


def run(arguments: list[str] | None) -> int:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("stoker").setLevel(logging.INFO)
    try:
        settings = read_serve_flags(build_parser().parse_args(arguments))
        serve(settings, plan_workers(settings))
    except StartupError as error:
        print("stoker: error:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 1
    return 0

"""The flags with which a client command starts a server of its own."""

import argparse
import contextlib
import re

from ...ipc.errors import StartupError
from ..llama_flags import read_model
from ..values import AddFlag, text

SHORT_FLAG = re.compile("-[a-z][a-z-]*")
EPILOG = "With -m or -hf and no --url, all other flags go to `stoker serve`."


def add_model_flags(add: AddFlag) -> None:
    add(
        "-m",
        "--model",
        type=text,
        help="start a server with this folder, GGUF file or hub name; "
        "with --url, the name to ask for",
    )
    hub = "start a server with this GGUF from the hub"
    add("-hf", "-hfr", "--hf-repo", type=text, metavar="REPO[:QUANT]", help=hub)
    add("-hff", "--hf-file", type=text, metavar="FILE", help="the file in --hf-repo")


def parse_flags(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """Adds `serve_flags`: those for a server of our own, or None if one is to be found running."""
    parser.epilog = EPILOG
    # argparse would read the server's -fa as our `-f a`, and its -c as short for our -cb.
    hidden = {}
    for each in filter(SHORT_FLAG.fullmatch, arguments):
        with contextlib.suppress(argparse.ArgumentError):  # it is one of ours
            parser.add_argument(each, dest="unused", help=argparse.SUPPRESS)
            hidden[each] = f"--\0{each}"
    flags, rest = parser.parse_known_args([hidden.get(each, each) for each in arguments])
    rest = [each.removeprefix("--\0") for each in rest]
    is_from_hub = flags.hf_repo is not None or flags.hf_file is not None
    if is_from_hub and flags.url:
        parser.error("-hf starts a server and --url names a running one; give only one")
    flags.serve_flags = None
    if (is_from_hub or flags.model is not None) and not flags.url:
        try:
            flags.serve_flags = [f"--model={read_model(flags)}", *rest]
        except StartupError as error:
            parser.error(str(error))
    elif rest:
        parser.error(
            f"unrecognized arguments: {' '.join(rest)} (the server's need -m and no --url)"
        )
    return flags

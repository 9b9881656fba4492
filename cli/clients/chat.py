"""The flags of `stoker chat`. Where llama.cpp's `llama-cli` has one, it is spelt the same."""

import argparse
import signal
import sys

from ...scripts.chat.session import ChatSettings, run_chat
from ...scripts.client.errors import CommandError
from ...scripts.client.terminal import Terminal
from ..values import between, from_flags, or_automatic, text, whole
from .server_flags import add_model_flags, parse_flags
from .target_flags import MAX_COUNT, add_target_flags, read_target


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    add_chat_flags(parser)
    flags = parse_flags(parser, arguments)
    terminal = Terminal()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # An exception, unlike a sudden exit, lets the line editor put the terminal back.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        target = read_target(flags, {"temperature": flags.temp, "seed": flags.seed})
        run_chat(from_flags(ChatSettings, flags, target=target), terminal)
    except CommandError as error:
        terminal.fail(error)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def add_chat_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add_model_flags(add)
    add_target_flags(add)
    parser.set_defaults(endpoint="chat", timeout=None)
    add = parser.add_argument_group("conversation").add_argument
    add("-sys", "--system-prompt", type=text, default="", metavar="TEXT", help="(default: none)")
    add(
        "-n",
        "--n-predict",
        dest="max_tokens",
        type=or_automatic("-1", whole(1, MAX_COUNT)),
        metavar="N",
        help="the most tokens in a reply (default: -1, no limit)",
    )
    add("--temp", type=between(0, 2), metavar="T", help="(default: the server's)")
    add("-s", "--seed", type=whole(0, 2**53), metavar="N", help="makes the replies repeatable")

"""The flags of `stoker chat`. Where llama.cpp's `llama-cli` has one, it is spelt the same."""

import argparse
from dataclasses import dataclass

from ...cli.values import between, or_automatic, text, whole
from ..load.client import Target
from ..load.flags import MAX_COUNT, add_target_flags, read_target
from ..load.server_flags import add_model_flags


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    target: Target
    serve_flags: list[str] | None  # for a server of our own
    system_prompt: str
    max_tokens: int | None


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
        type=or_automatic("-1", whole(1, MAX_COUNT)),
        metavar="N",
        help="the most tokens in a reply (default: -1, no limit)",
    )
    add("--temp", type=between(0, 2), metavar="T", help="(default: the server's)")
    add("-s", "--seed", type=whole(0, 2**53), metavar="N", help="makes the replies repeatable")


def read_chat_flags(flags: argparse.Namespace) -> ChatSettings:
    return ChatSettings(
        target=read_target(flags, {"temperature": flags.temp, "seed": flags.seed}),
        serve_flags=flags.serve_flags,
        system_prompt=flags.system_prompt,
        max_tokens=flags.n_predict,
    )

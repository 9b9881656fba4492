"""The flags of `stoker parallel`, which follow those of llama.cpp's `parallel` example."""

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass

from ...ipc.paths import typed_path
from .client import Target
from .errors import LoadError
from .files import read_lines
from .flags import MAX_CLIENTS, MAX_COUNT, add_target_flags, number, read_target, text
from .questions import QUESTIONS, SYSTEM_PROMPT

LONG_SHORT_FLAGS = "-np", "-ns", "-pps", "-cb"


@dataclass(frozen=True, kw_only=True)
class ParallelSettings:
    target: Target
    serve_flags: list[str] | None  # for a server of our own
    clients: int
    requests: int
    max_tokens: int | None
    system_prompt: str
    questions: list[str]
    junk: int
    seed: int


def add_parallel_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With -m and no --url, all other flags go to `stoker serve`."
    add = parser.add_argument_group("server").add_argument
    add(
        "-m",
        "--model",
        type=text,
        help="start a server with this model; with --url, the name to ask for",
    )
    add_target_flags(add)
    _add_workload_flags(parser.add_argument_group("workload").add_argument)


def _add_workload_flags(add: Callable[..., object]) -> None:
    def count(*names: str, lowest: int = 1, highest: int, default: int, help: str) -> None:
        kind = number(int, lowest, highest)
        add(*names, type=kind, default=default, metavar="N", help=f"{help} (default: {default})")

    count("-np", "--parallel", highest=MAX_CLIENTS, default=4, help="clients")
    count("-ns", "--sequences", highest=MAX_COUNT, default=16, help="requests in all")
    limit = "the most tokens in a reply; -1 is no limit"
    count("-n", "--n-predict", lowest=-1, highest=MAX_COUNT, default=128, help=limit)
    add("-f", "--file", type=typed_path, help="questions, one on each line (default: built in)")
    add("-p", "--prompt", type=text, help="the shared system prompt (default: built in)")
    junk = "put 0 to N-1 earlier exchanges before each question"
    count("--junk", highest=10_000, default=1, help=junk)
    count("-s", "--seed", lowest=0, highest=2**53, default=1234, help="orders the questions")
    add("--temp", type=number(float, 0, 2), metavar="T", help="(default: the server's)")
    add("--top-k", type=number(int, 0, MAX_COUNT), metavar="N", help="(default: the server's)")
    add("-pps", "-cb", action="store_true", help="always so: a shared prompt, continuous batching")


def parse_parallel_flags(
    parser: argparse.ArgumentParser, arguments: list[str]
) -> tuple[argparse.Namespace, list[str]]:
    """Our flags, and the rest. Those that argparse would misread are hidden: `-fa`, or `-c`."""
    hidden = {
        each: f"--\0{each}"
        for each in arguments
        if re.fullmatch("-c|-[a-z][a-z-]+", each) and each not in LONG_SHORT_FLAGS
    }
    flags, rest = parser.parse_known_args([hidden.get(each, each) for each in arguments])
    rest = [each.removeprefix("--\0") for each in rest]
    if rest and (flags.url or not flags.model):
        parser.error(
            f"unrecognized arguments: {' '.join(rest)} (the server's need -m and no --url)"
        )
    return flags, rest


def read_parallel_flags(flags: argparse.Namespace, rest: list[str]) -> ParallelSettings:
    is_chat = flags.endpoint == "chat"
    if flags.n_predict == -1 and not is_chat:
        raise LoadError(
            "-n -1 needs --endpoint chat: a completion with no limit stops at 16 tokens"
        )
    fields = {
        "temperature": flags.temp,
        "top_k": flags.top_k,
        "stop": None if is_chat else ["User:"],
    }
    return ParallelSettings(
        target=read_target(flags, fields),
        serve_flags=[f"--model={flags.model}", *rest] if flags.model and not flags.url else None,
        clients=flags.parallel,
        requests=flags.sequences,
        max_tokens=None if flags.n_predict == -1 else flags.n_predict,
        system_prompt=SYSTEM_PROMPT if flags.prompt is None else flags.prompt,
        questions=list(read_lines(flags.file).values()) if flags.file else QUESTIONS,
        junk=flags.junk,
        seed=flags.seed,
    )

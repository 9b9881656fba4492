"""The flags of `stoker parallel`, which follow those of llama.cpp's `parallel` example."""

import argparse

from ...ipc.files import user_path
from ...scripts.client.errors import CommandError
from ...scripts.client.run import run_command
from ...scripts.load.files import read_lines
from ...scripts.load.parallel import ParallelSettings, run_parallel
from ...scripts.load.workloads.questions import QUESTIONS, SYSTEM_PROMPT
from ..values import AddFlag, between, text, whole
from .server_flags import add_model_flags, parse_flags
from .target_flags import MAX_CLIENTS, MAX_COUNT, add_request_flags, add_target_flags, read_target


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    add_parallel_flags(parser)
    flags = parse_flags(parser, arguments)
    return run_command(lambda terminal: run_parallel(read_parallel_flags(flags), terminal))


def add_parallel_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add_model_flags(add)
    add_target_flags(add)
    add_request_flags(add)
    _add_workload_flags(parser.add_argument_group("workload").add_argument)


def _add_workload_flags(add: AddFlag) -> None:
    def count(*names: str, lowest: int = 1, highest: int, default: int, help: str) -> None:
        kind = whole(lowest, highest)
        add(*names, type=kind, default=default, metavar="N", help=f"{help} (default: {default})")

    count("-np", "--parallel", highest=MAX_CLIENTS, default=4, help="clients")
    count("-ns", "--sequences", highest=MAX_COUNT, default=16, help="requests in all")
    limit = "the most tokens in a reply; -1 is no limit"
    count("-n", "--n-predict", lowest=-1, highest=MAX_COUNT, default=128, help=limit)
    add("-f", "--file", type=user_path, help="questions, one on each line (default: built in)")
    add("-p", "--prompt", type=text, help="the shared system prompt (default: built in)")
    junk = "put 0 to N-1 earlier exchanges before each question"
    count("--junk", highest=10_000, default=1, help=junk)
    count("-s", "--seed", lowest=0, highest=2**53, default=1234, help="orders the questions")
    add("--temp", type=between(0, 2), metavar="T", help="(default: the server's)")
    add("--top-k", type=whole(0, MAX_COUNT), metavar="N", help="(default: the server's)")
    add("-pps", "-cb", action="store_true", help="always so: a shared prompt, continuous batching")


def read_parallel_flags(flags: argparse.Namespace) -> ParallelSettings:
    is_chat = flags.endpoint == "chat"
    if flags.n_predict == -1 and not is_chat:
        raise CommandError(
            "-n -1 needs --endpoint chat: a completion with no limit stops at 16 tokens"
        )
    fields = {
        "temperature": flags.temp,
        "top_k": flags.top_k,
        "stop": None if is_chat else ["User:"],
    }
    return ParallelSettings(
        target=read_target(flags, fields),
        serve_flags=flags.serve_flags,
        clients=flags.parallel,
        requests=flags.sequences,
        max_tokens=None if flags.n_predict == -1 else flags.n_predict,
        system_prompt=SYSTEM_PROMPT if flags.prompt is None else flags.prompt,
        questions=list(read_lines(flags.file).values()) if flags.file else QUESTIONS,
        junk=flags.junk,
        seed=flags.seed,
    )

"""The flags of `stoker bench`."""

import argparse
import math
import secrets
from collections.abc import Callable
from typing import get_args

from ...ipc.files import user_path
from ...scripts.client.errors import CommandError
from ...scripts.client.run import run_command
from ...scripts.load.bench import MIN_REQUESTS, REQUESTS_PER_CLIENT, BenchSettings, run_bench
from ...scripts.load.files import check_outputs
from ...scripts.load.report.results import Limits, Load, Measure, Pace
from ...scripts.load.workloads.scenarios import Scenario, ScenarioName, Span
from ...scripts.load.workloads.trace import MAX_TOKENS, Trace, read_trace
from ..values import AddFlag, between, from_flags, text, whole
from .target_flags import MAX_CLIENTS, MAX_COUNT, add_request_flags, add_target_flags, read_target

PROMPT_TOKENS = Span(256, 256)
PREFIX_TOKENS = {"shared-prefix": 1024, "agents": 4096}
TURNS = 4
TOOL_CALLS = 2
NUM_AGENTS = 8


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    add_bench_flags(parser)
    flags = parser.parse_args(arguments)
    return run_command(lambda terminal: run_bench(read_bench_flags(flags), terminal))


def add_bench_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add_target_flags(add)
    add_request_flags(add)
    add("--model", type=text, metavar="NAME", help="(default: the first in /v1/models)")
    _add_workload_flags(parser.add_argument_group("workload").add_argument)
    load = parser.add_argument_group("load", "A list such as 1,4,16 is a sweep.")
    _add_pace_flags(load.add_mutually_exclusive_group().add_argument)
    _add_length_flags(load.add_argument)
    add = parser.add_argument_group("results").add_argument
    add(
        "--goodput",
        type=_limits,
        default="ttft=2000,tpot=100",
        metavar="LIMITS",
        help="a good request's most milliseconds of ttft, gap, tpot or latency "
        "(default: %(default)s)",
    )
    add("--json", type=user_path, metavar="FILE", help="write all figures as JSON")
    add("--html", type=user_path, metavar="FILE", help="write a report with plots")


def _add_workload_flags(add: AddFlag) -> None:
    add("--scenario", choices=get_args(ScenarioName), help="(default: random)")
    add(
        "--trace",
        type=user_path,
        metavar="FILE",
        help="JSON Lines requests, in place of a scenario",
    )
    span = {"type": _span, "metavar": "N|A-B"}
    add("--prompt-tokens", **span, help=f"of a question (default: {PROMPT_TOKENS})")
    add("--output-tokens", **span, default="128", help="of a reply (default: %(default)s)")
    add(
        "--prefix-tokens",
        type=whole(1, MAX_TOKENS),
        metavar="N",
        help=f"of the shared system prompt (shared-prefix: {PREFIX_TOKENS['shared-prefix']}; "
        f"agents: {PREFIX_TOKENS['agents']}; multi-turn: none)",
    )
    count = {"type": whole(1, 10_000), "metavar": "N"}
    add("--prefixes", **count, help="how many different system prompts (default: 1)")
    add("--turns", **count, help=f"of a conversation (default: {TURNS})")
    add("--tool-calls", **count, help=f"in each turn of an agent (default: {TOOL_CALLS})")
    add("--think-time", type=between(0, 10**6), metavar="SECONDS", help="between turns")
    add("--no-ignore-eos", action="store_true", help="let replies end early, at an end token")
    add("--seed", type=whole(0, 2**53), metavar="N", help="(default: a new one each run)")


def _add_pace_flags(add: AddFlag) -> None:
    clients, factors = _sweep(whole(1, MAX_CLIENTS)), _sweep(between(0.001, 10**6))
    meaning = f"closed-loop clients (default: 1; agents: {NUM_AGENTS})"
    add("--concurrency", type=clients, metavar="N,...", help=meaning)
    add("--rate", type=factors, metavar="R,...", help="Poisson arrivals, in requests a second")
    add("--speed", type=factors, metavar="X,...", help="replay a trace's timestamps (default: 1)")


def _add_length_flags(add: AddFlag) -> None:
    add(
        "--requests",
        type=whole(1, MAX_COUNT),
        metavar="N",
        help=f"at each level (default: {REQUESTS_PER_CLIENT} a client and at least "
        f"{MIN_REQUESTS}, or the whole trace)",
    )
    add(
        "--duration",
        type=between(0.001, 10**7),
        default=math.inf,
        metavar="SECONDS",
        help="at each level, start no request after this time",
    )
    add(
        "--warmup",
        type=whole(0, MAX_COUNT),
        default=2,
        metavar="N",
        help="unmeasured requests before the first level (default: %(default)s)",
    )


def read_bench_flags(flags: argparse.Namespace) -> BenchSettings:
    check_outputs({"--json": flags.json, "--html": flags.html}, flags.trace)
    loads = [Load(pace, value) for pace in get_args(Pace) for value in getattr(flags, pace) or []]
    workload = _read_trace(flags, is_swept=len(loads) > 1) if flags.trace else _read_scenario(flags)
    is_timed = isinstance(workload, Trace) and workload.has_timestamps
    if flags.speed and not is_timed:
        raise CommandError("--speed needs a --trace with timestamps")
    num_clients = NUM_AGENTS if flags.scenario == "agents" else 1
    return from_flags(
        BenchSettings,
        flags,
        target=read_target(flags, {"ignore_eos": None if flags.no_ignore_eos else True}),
        workload=workload,
        loads=loads or [Load("speed" if is_timed else "concurrency", num_clients)],
        seed=secrets.randbelow(10**9) if flags.seed is None else flags.seed,
        limits=flags.goodput,
    )


def _read_trace(flags: argparse.Namespace, is_swept: bool) -> Trace:
    made_up = "scenario", "prompt_tokens", "prefix_tokens", "prefixes", "turns", "think_time"
    _refuse(flags, (*made_up, "tool_calls"), "cannot be combined with --trace")
    trace = read_trace(flags.trace, flags.endpoint, flags.output_tokens, is_swept)
    if (flags.requests or 0) > len(trace.lines):
        raise CommandError(
            f"--requests is {flags.requests}, but {flags.trace} has {len(trace.lines)}"
        )
    return trace


def _read_scenario(flags: argparse.Namespace) -> Scenario:
    name: ScenarioName = flags.scenario or "random"
    has_turns = name in ("multi-turn", "agents")
    if not has_turns:
        _refuse(flags, ("turns", "think_time"), "needs --scenario multi-turn or agents")
    if name != "agents":
        _refuse(flags, ("tool_calls",), "needs --scenario agents")
    elif flags.endpoint != "chat":
        raise CommandError("--scenario agents needs --endpoint chat, since only chats have tools")
    if name == "random":
        reason = "needs --scenario shared-prefix, multi-turn or agents"
        _refuse(flags, ("prefix_tokens", "prefixes"), reason)
    prefix_tokens = flags.prefix_tokens or PREFIX_TOKENS.get(name, 0)
    if not prefix_tokens:
        _refuse(flags, ("prefixes",), "needs --prefix-tokens")
    return Scenario(
        name=name,
        prompt_tokens=flags.prompt_tokens or PROMPT_TOKENS,
        output_tokens=flags.output_tokens,
        prefix_tokens=prefix_tokens,
        prefixes=flags.prefixes or 1,
        turns=flags.turns or (TURNS if has_turns else 1),
        tool_calls=flags.tool_calls or (TOOL_CALLS if name == "agents" else 0),
        think_time=flags.think_time or 0.0,
    )


def _refuse(flags: argparse.Namespace, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if getattr(flags, name) is not None:
            raise CommandError(f"--{name.replace('_', '-')} {reason}")


def _sweep(parse: Callable[[str], float]) -> Callable[[str], list[float]]:
    return lambda given: [parse(item) for item in given.split(",")]


def _span(given: str) -> Span:
    parts = given.split("-", 1) if given.find("-") > 0 else [given]
    ends = [whole(1, MAX_TOKENS)(part) for part in parts]
    if ends[0] > ends[-1]:
        raise argparse.ArgumentTypeError(f"{given!r} must have its lower end first")
    return Span(ends[0], ends[-1])


def _limits(given: str) -> Limits:
    measures: dict[str, Measure] = {each: each for each in get_args(Measure)}
    limits: Limits = {}
    for item in given.split(","):
        name, _, value = item.partition("=")
        if (measure := measures.pop(name.strip(), None)) is None:
            raise argparse.ArgumentTypeError(
                f"{item!r} is not NAME=MILLISECONDS; the names are "
                f"{', '.join(get_args(Measure))}, each at most once"
            )
        limits[measure] = between(0, 10**9)(value)
    return limits

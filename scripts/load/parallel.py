"""`stoker parallel`: clients work through questions under one system prompt, in plain view."""

import argparse
import asyncio
import itertools
import random
from collections.abc import Iterator

from . import server_stats
from .client import Client
from .exchange import Message, Request, message, text_of
from .own_server import connect_or_start
from .parallel_flags import ParallelSettings, add_parallel_flags, read_parallel_flags
from .questions import SMALL_TALK
from .results import Level, Load
from .server_flags import parse_flags
from .summary import summarize
from .tables import Table, figure, level_notes, level_tables
from .terminal import Terminal
from .tool import run_tool
from .traffic import Conversation, Outcome, Traffic

LABELS = {"system": "", "user": "User: ", "assistant": "Assistant: "}


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    add_parallel_flags(parser)
    flags = parse_flags(parser, arguments)

    async def work(terminal: Terminal) -> bool:
        settings = read_parallel_flags(flags)
        async with connect_or_start(settings.target, settings.serve_flags, terminal.note) as client:
            return await _run(settings, client, terminal)

    return run_tool(work)


def conversations(settings: ParallelSettings) -> Iterator[Conversation]:
    """No question comes again before all have been asked."""
    chance = random.Random(settings.seed)
    rounds = (chance.sample(settings.questions, len(settings.questions)) for _ in itertools.count())
    for question in itertools.islice(itertools.chain.from_iterable(rounds), settings.requests):
        messages = [message("system", settings.system_prompt)] if settings.system_prompt else []
        for asked, answered in chance.choices(SMALL_TALK, k=chance.randrange(settings.junk)):
            messages += [message("user", asked), message("assistant", answered)]
        messages.append(message("user", question))
        if settings.target.endpoint == "completions":
            lines = [LABELS[each["role"]] + text_of(each) for each in messages]
            messages = [message("user", "\n".join([*lines, "Assistant:"]))]
        yield [Request(messages, settings.max_tokens)]


async def _run(settings: ParallelSettings, client: Client, terminal: Terminal) -> bool:
    def show(outcome: Outcome) -> None:
        _show_exchange(outcome, f"{len(traffic.exchanges)}/{settings.requests}", terminal)

    terminal.facts([("Server", client.target.url), ("Model", client.model)])
    traffic = Traffic(client, show)
    before, after = await server_stats.poll(client), None
    try:
        await traffic.closed_loop(conversations(settings), settings.clients)
        after = before and await server_stats.poll(client)
    except asyncio.CancelledError:
        terminal.note("Interrupted.")
        raise
    finally:
        load = Load("concurrency", settings.clients)
        level = summarize(traffic, load, {}, server_stats.subtract(after, before))
        _show_totals(level, terminal)
    return not level.failed


def _show_exchange(outcome: Outcome, position: str, terminal: Terminal) -> None:
    exchange = outcome.exchange
    head = f"\n[{position}] client {outcome.client + 1}:"
    question = ("Question", _question(outcome.messages))
    if exchange.cause:
        terminal.say(f"{head} failed after {exchange.latency:.2f} s", "red")
        terminal.facts([question, ("Cause", f"{exchange.cause}: {exchange.detail}")])
        return
    cached = "" if exchange.cached_tokens is None else f" ({exchange.cached_tokens} cached)"
    terminal.say(
        f"{head} {exchange.prompt_tokens} prompt tokens{cached}, "
        f"{exchange.output_tokens} generated in {exchange.latency:.2f} s, "
        f"first after {exchange.ttft:.2f} s",
        "cyan",
    )
    terminal.facts([question, ("Answer", outcome.answer.strip())])


def _question(messages: list[Message]) -> str:
    """A question is one line, so in a labelled prompt it is the last but one."""
    *earlier, last = text_of(messages[-1]).split("\n")
    return earlier[-1].removeprefix(LABELS["user"]) if earlier else last


def _show_totals(level: Level, terminal: Terminal) -> None:
    terminal.say(
        f"\n{level.load}: {level.completed} completed and {level.failed} failed "
        f"in {level.seconds:.2f} s",
        "bold",
    )
    if level.completed:
        counts = level.client
        totals = {
            "Prompt": counts.prompt_tokens,
            "  of them cached": counts.cached_tokens,
            "Generated": counts.output_tokens,
            "Prompt and generated": counts.prompt_tokens + counts.output_tokens,
        }
        rows = [
            [name, figure(count), figure(count and count / level.seconds)]
            for name, count in totals.items()
        ]
        terminal.table(Table(["Totals", "tokens", "tokens/s"], rows))
    for table in level_tables(level):
        terminal.table(table)
    for note in level_notes(level):
        terminal.say(note, "yellow")

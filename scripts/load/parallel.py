"""`stoker parallel`: clients work through questions under one system prompt."""

import asyncio
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

from ..client.client import Target
from ..client.exchange import Message, RequestSpec, message, text_of
from ..client.own_server import connect_or_start
from ..client.terminal import Table, Terminal
from .report import server_stats
from .report.results import Level, Load
from .report.summary import summarize
from .report.tables import figure, level_notes, level_tables
from .traffic import Conversation, Outcome, Traffic
from .workloads.questions import SMALL_TALK

LABELS = {"system": "", "user": "User: ", "assistant": "Assistant: "}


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


def conversations(settings: ParallelSettings) -> Iterator[Conversation]:
    """No question comes again before all have been asked."""
    rng = random.Random(settings.seed)
    rounds = (rng.sample(settings.questions, len(settings.questions)) for _ in itertools.count())
    for question in itertools.islice(itertools.chain.from_iterable(rounds), settings.requests):
        messages = [message("system", settings.system_prompt)] if settings.system_prompt else []
        for asked, answered in rng.choices(SMALL_TALK, k=rng.randrange(settings.junk)):
            messages += [message("user", asked), message("assistant", answered)]
        messages.append(message("user", question))
        if settings.target.endpoint == "completions":
            lines = [LABELS[each["role"]] + text_of(each) for each in messages]
            messages = [message("user", "\n".join([*lines, "Assistant:"]))]
        yield [RequestSpec(messages, settings.max_tokens)]


async def run_parallel(settings: ParallelSettings, terminal: Terminal) -> bool:
    """Returns whether every request succeeded."""

    def show(outcome: Outcome) -> None:
        _show_exchange(outcome, f"{len(traffic.exchanges)}/{settings.requests}", terminal)

    async with connect_or_start(settings.target, settings.serve_flags, terminal.note) as client:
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

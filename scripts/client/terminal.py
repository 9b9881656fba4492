"""Prints for people. Whatever a server or a file says is shown as text and nothing else."""

import io
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import rich.box
import rich.table
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from .exchange import Exchange, now

SECONDS_BETWEEN_LINES = 10.0  # of progress, where there is no terminal
PIPED_WIDTH = 200

# Control characters other than tab and line feed, direction overrides, and lone surrogates.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Table(NamedTuple):
    head: list[str]
    rows: list[list[str]]


def escape_controls(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


class Terminal:
    """Results go to standard output; progress and errors go to standard error."""

    def __init__(self) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        self._out = Console()
        self._err = Console(stderr=True)
        if not self._out.is_terminal:
            self._out.width = PIPED_WIDTH

    def say(self, text: str = "", style: str = "") -> None:
        """Prints a result."""
        self._out.print(Text(escape_controls(text), style), soft_wrap=True)

    def note(self, text: str, style: str = "") -> None:
        """Prints a remark on standard error."""
        self._err.print(Text(escape_controls(text), style), soft_wrap=True)

    def fail(self, error: Exception) -> None:
        self.note(f"stoker: error: {' '.join(str(error).splitlines())}")

    def stream(self, text: str, is_aside: bool) -> None:
        """A piece of text, with its tabs and spaces as they are. An aside is a dim note."""
        console = self._err if is_aside else self._out
        piece = Segment(escape_controls(text), Style(dim=True) if is_aside else None)
        console.print(Segments([piece]), crop=False)

    def facts(self, facts: list[tuple[str, str]]) -> None:
        width = max(len(name) for name, _ in facts) + 2
        for name, value in facts:
            value = value.replace("\n", "\n" + " " * width)
            line = Text.assemble((f"{name}:".ljust(width), "bold"), escape_controls(value))
            self._out.print(line, soft_wrap=True)

    def table(self, table: Table) -> None:
        shown = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
        for index, name in enumerate(table.head):
            shown.add_column(Text(name), justify="right" if index else "left", overflow="fold")
        for row in table.rows:
            shown.add_row(*map(Text, row))
        self.say()
        self._out.print(shown)

    @contextmanager
    def progress(
        self, label: str, requests: int | None, duration: float = math.inf
    ) -> Iterator[Callable[[Exchange], None]]:
        """Yields a function to call with each exchange that ends."""
        started = printed = now()
        ended = failed = 0
        columns = TextColumn(label), BarColumn(), TextColumn("{task.description}")
        bar = Progress(
            *columns,
            TimeElapsedColumn(),
            console=self._err,
            transient=True,
            refresh_per_second=2,  # drawing holds the interpreter, and so delays the timing
            redirect_stdout=False,
        )
        task = bar.add_task("", total=1.0)

        def advance(exchange: Exchange) -> None:
            nonlocal ended, failed, printed
            ended, failed = ended + 1, failed + bool(exchange.cause)
            status = f"{ended}{f'/{requests}' if requests else ''} requests, {failed} failed"
            share = max(ended / (requests or math.inf), (now() - started) / duration)
            bar.update(task, completed=min(share, 0.999), description=status)  # 1 stops its clock
            if not self._err.is_interactive and now() - printed >= SECONDS_BETWEEN_LINES:
                self.note(f"{label}: {status}")
                printed = now()

        with bar if self._err.is_interactive else nullcontext():
            yield advance

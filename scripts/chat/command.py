"""Runs `stoker chat`.

The event loop runs only while something is awaited, so that line editing has the main thread and
Ctrl-C is a plain `KeyboardInterrupt`, which `asyncio.Runner` turns into the end of one request.
"""

import argparse
import asyncio
import getpass
import io
import re
import signal
import sys
from contextlib import AsyncExitStack
from dataclasses import replace

from ..load.client import Client, connect
from ..load.errors import KeyNeededError, LoadError
from ..load.flags import checked_key
from ..load.own_server import connect_or_start
from ..load.server_flags import parse_flags
from ..load.terminal import Terminal
from . import keyboard
from .conversation import Conversation
from .flags import ChatSettings, add_chat_flags, read_chat_flags

HELP = """\
/clear        forget the conversation
/retry        answer the last message again
/system TEXT  set the system prompt; without TEXT, remove it
/exit         leave, as Ctrl-D does
Ctrl-C stops a reply. A backslash at the end of a line continues the message."""

COMMAND = re.compile(r"(/[a-z?]+)(?:\s+(.*))?", re.DOTALL)


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    add_chat_flags(parser)
    flags = parse_flags(parser, arguments)
    terminal = Terminal()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # An exception, unlike a sudden exit, lets the line editor put the terminal back.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        _chat(read_chat_flags(flags), terminal)
    except LoadError as error:
        terminal.fail(error)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _chat(settings: ChatSettings, terminal: Terminal) -> None:
    piped = None if sys.stdin and sys.stdin.isatty() else keyboard.read_piped()
    stack = AsyncExitStack()
    with asyncio.Runner() as runner:
        try:
            opening = connect_or_start(settings.target, settings.serve_flags, terminal.note)
            try:
                client = runner.run(stack.enter_async_context(opening))
            except KeyNeededError:
                if piped or settings.serve_flags or settings.target.api_key:
                    raise
                target = replace(settings.target, api_key=_ask_for_key())
                client = runner.run(stack.enter_async_context(connect(target)))
            conversation = Conversation(settings, client, terminal)
            if piped:
                runner.run(conversation.ask(piped))
            else:
                _converse(conversation, client, runner, terminal)
        finally:
            runner.run(stack.aclose())


def _ask_for_key() -> str:
    try:
        return checked_key(getpass.getpass("API key: "))
    except (EOFError, UnicodeError):
        raise LoadError("the server needs an API key") from None


def _converse(
    conversation: Conversation, client: Client, runner: asyncio.Runner, terminal: Terminal
) -> None:
    keyboard.enable_editing()
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    terminal.note(f"{client.model} at {client.target.url}", "bold")
    terminal.note("/help lists the commands, and Ctrl-D leaves.", "dim")
    while True:
        try:
            terminal.note("")
            runner.run(_obey(keyboard.read_typed(), conversation, terminal))
        except LoadError as error:
            terminal.note(str(error), "red")
        except KeyboardInterrupt:
            terminal.note(" [stopped; Ctrl-D leaves]", "dim")
        except EOFError:
            terminal.note("")
            return


async def _obey(typed: str, conversation: Conversation, terminal: Terminal) -> None:
    command = COMMAND.fullmatch(typed)
    match command.groups("") if command else None:
        case None:
            if typed:
                await conversation.ask(typed)
        case "/retry", "":
            await conversation.retry()
        case "/clear", "":
            conversation.clear()
            terminal.note("The conversation is forgotten.", "dim")
        case "/system", text:
            conversation.system_prompt = text
            terminal.note(f"The system prompt is {'set' if text else 'removed'}.", "dim")
        case (("/exit" | "/quit"), ""):
            raise EOFError
        case (("/help" | "/?"), ""):
            terminal.note(HELP)
        case _:
            raise LoadError(f"That is not a command. These are:\n{HELP}")

"""Reads what the user types or pipes in."""

import contextlib
import sys

from ...ipc.files import decode_text
from ..client.errors import CommandError

NOT_TEXT = "the message is not UTF-8 text"


def enable_editing() -> None:
    """Arrow keys and earlier lines, for `input`. Nothing is written to disk."""
    with contextlib.suppress(ImportError):  # Python can be built without it
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message


def read_typed() -> str:
    """Raises `EOFError` at Ctrl-D."""
    lines = [_read_line("> ")]
    while lines[-1].endswith("\\"):
        lines[-1:] = lines[-1][:-1], _read_line(". ")
    text = "\n".join(lines)
    try:
        text.encode()
    except UnicodeError:
        raise CommandError(NOT_TEXT) from None
    return text.replace("\r\n", "\n").strip()


def read_piped() -> str:
    try:
        text = decode_text(sys.stdin.buffer.read() if sys.stdin else b"").strip()
    except UnicodeError:
        raise CommandError(NOT_TEXT) from None
    if not text:
        raise CommandError("standard input is empty; pipe a message in, or run this in a terminal")
    return text


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # and not among the answers
    return input()

"""Reads and writes the files that are named on the command line."""

import os
from pathlib import Path

from ...ipc.files import decode_text
from ..client.errors import CommandError


def read_lines(path: Path) -> dict[int, str]:
    """The lines that are not blank, by their number in an editor."""
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, errors="replace")
        number = len(f"{before}.".encode().splitlines())
        raise CommandError(f"{path}, line {number}: not UTF-8; save the file as UTF-8") from None
    lines = {}
    # Ctrl-Z ends a file from DOS tools, and joined files have a BOM in the middle.
    for number, line in enumerate(text.rstrip("\x1a").split("\n"), 1):
        if "\0" in line:
            raise CommandError(f"{path}, line {number}: has a NUL byte, so this is not a text file")
        if line := line.lstrip("\ufeff").strip():
            lines[number] = line
    if not lines:
        raise CommandError(f"{path} is empty")
    return lines


def check_outputs(outputs: dict[str, Path | None], source: Path | None) -> None:
    """Checks that the files can be written. It changes none, so a failed run loses no result."""
    taken = {os.path.realpath(source): "the input"} if source else {}
    for flag, path in outputs.items():
        if path is None:
            continue
        real = os.path.realpath(path)
        if real in taken:
            raise CommandError(f"{flag} {path} would overwrite {taken[real]}")
        taken[real] = f"the file of {flag}"
        try:
            is_new = not path.exists()
            if not path.is_fifo():  # whose reader would take our closing it for the end
                path.open("ab").close()
            if is_new:
                Path(real).unlink()
        except OSError as error:
            raise CommandError(f"cannot write {flag} {path}: {error.strerror}") from None


def write_outputs(contents: dict[Path, bytes]) -> None:
    problems = []
    for path, content in contents.items():
        try:
            path.write_bytes(content)
        except OSError as error:
            problems.append(f"cannot write {path}: {error.strerror}")
    if problems:
        raise CommandError("; ".join(problems))

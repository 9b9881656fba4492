"""The files that a user names."""

import json
import os
import re
from pathlib import Path

from .errors import LoadError

LINE_END = re.compile(r"\r\n|\r|\n")  # not `splitlines`, which also cuts at U+2028 inside a text


def read_lines(path: Path) -> dict[int, str]:
    """The lines that are not blank, by their number in an editor."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with or without a BOM
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, errors="replace")
        number = len(LINE_END.split(before))
        raise LoadError(f"{path}, line {number}: not UTF-8; save the file as UTF-8") from None
    lines = {}
    # Ctrl-Z ends a file from DOS tools, and joined files have a BOM in the middle.
    for number, line in enumerate(LINE_END.split(text.rstrip("\x1a")), 1):
        if "\0" in line:
            raise LoadError(f"{path}, line {number}: has a NUL byte, so this is not a text file")
        if line := line.lstrip("\ufeff").strip():
            lines[number] = line
    if not lines:
        raise LoadError(f"{path} is empty")
    return lines


def check_outputs(outputs: dict[str, Path | None], source: Path | None) -> None:
    """Leaves the files as they are, so that a run that fails costs no earlier result."""
    taken = {os.path.realpath(source): "the input"} if source else {}
    for flag, path in outputs.items():
        if path is None:
            continue
        real = os.path.realpath(path)
        if real in taken:
            raise LoadError(f"{flag} {path} would overwrite {taken[real]}")
        taken[real] = f"the file of {flag}"
        try:
            is_new = not path.exists()
            if not path.is_fifo():  # whose reader would take our closing it for the end
                path.open("ab").close()
            if is_new:
                Path(real).unlink()
        except OSError as error:
            raise LoadError(f"cannot write {flag} {path}: {error.strerror}") from None


def write_outputs(contents: dict[Path, bytes]) -> None:
    problems = []
    for path, content in contents.items():
        try:
            path.write_bytes(content)
        except OSError as error:
            problems.append(f"cannot write {path}: {error.strerror}")
    if problems:
        raise LoadError("; ".join(problems))

"""Reads the text files that flags name."""

import re

from ..ipc.errors import StartupError
from ..ipc.files import decode_text, user_path

MAX_BYTES = 32 * 2**20

_COMMENT = re.compile(r"(^|\s)#.*")
_KEY = re.compile(r"""(?:(?!["',;])[!-~])+""")
_KEY_RULE = "a key is ASCII text without spaces, quotes, commas or semicolons"


def read_text(flag: str, name: str) -> str:
    try:
        with user_path(name).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise StartupError(f"{flag} {name} is larger than {MAX_BYTES} bytes")
        text = decode_text(data)
    except OSError as error:
        raise StartupError(f"cannot read {flag} {name}: {error.strerror}") from None
    except UnicodeError:
        text = None
    if text is None or "\0" in text:
        raise StartupError(f"{flag} {name} is not text in UTF-8 or UTF-16; save it as UTF-8")
    if not text.strip():
        raise StartupError(f"{flag} {name} is empty")
    return text


def read_api_keys(values: list[str], files: list[str]) -> list[str]:
    """A flag or file without a key is refused, since it could leave the server open.

    No error message repeats a key.
    """
    keys = [key.strip() for value in values for key in value.split(",")]
    if not all(map(_KEY.fullmatch, keys)):
        raise StartupError(f"an --api-key is empty or not valid: {_KEY_RULE}")
    for name in files:
        lines = [_COMMENT.sub("", line) for line in read_text("--api-key-file", name).split("\n")]
        found = {number: line.strip() for number, line in enumerate(lines, 1) if line.strip()}
        if not found:
            raise StartupError(f"--api-key-file {name} has no key")
        for number, key in found.items():
            if not _KEY.fullmatch(key):
                raise StartupError(f"line {number} of --api-key-file {name} is no key: {_KEY_RULE}")
        keys += found.values()
    return keys

"""Reads the text files that flags name."""

from ..ipc.errors import StartupError
from ..ipc.files import decode_text, user_path

MAX_BYTES = 32 * 2**20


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

"""Paths and text files as people give them to us."""

import io
import json
import os
from pathlib import Path


def user_path(text: str) -> Path:
    """Expands `~`, which a shell leaves alone in `--flag=~/file`."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises on an unknown user)


def decode_text(data: bytes) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, or raises `UnicodeError`.

    A byte order mark is dropped, and every kind of line ending becomes a newline.
    """
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()

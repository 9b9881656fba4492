"""Paths as people type them."""

import os
import re
from pathlib import Path


def typed_path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises on an unknown user)


def gguf_parts(name: str) -> list[str]:
    """The names of all the files of a split GGUF model, from any one of them; else just `name`."""
    match = re.fullmatch(r"(.*)-\d{5}-of-(?!0{5})(\d{5})\.gguf", name)
    if match is None:
        return [name]
    stem, count = match.groups()
    return [f"{stem}-{part:05}-of-{count}.gguf" for part in range(1, int(count) + 1)]

"""Paths as people type them."""

import os
from pathlib import Path


def typed_path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises on an unknown user)

"""Picks one model from the GGUF files of a repository or a folder."""

import re
from collections.abc import Iterable

from ..ipc.paths import gguf_parts

DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # in llama.cpp's order of preference


def gguf_models(names: Iterable[str]) -> list[str]:
    """The first file of each. Vision projectors and importance matrices are no models."""
    files = (name for name in names if name.lower().endswith(".gguf"))
    models = (name for name in files if not re.search(r"mmproj|(^|[./_])imatrix\.gguf", name))
    return sorted({gguf_parts(name)[0] for name in models})


def choose_gguf(names: Iterable[str], tag: str) -> str | None:
    """`tag` is a file's name, or a word in it such as Q4_K_M. Without one, a default is taken."""
    models = gguf_models(names)
    if tag.lower().endswith(".gguf"):
        return first if (first := gguf_parts(tag)[0]) in models else None
    for word in [tag] if tag else DEFAULT_TAGS:
        pattern = re.compile(rf"(?<![a-z\d]){re.escape(word)}(?!\w)", re.IGNORECASE)
        if matches := list(filter(pattern.search, models)):
            return min(matches, key=len)  # the plain one, of variants such as UD-Q4_K_M
    return models[0] if len(models) == 1 and not tag else None

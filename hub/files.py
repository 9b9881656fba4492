"""Decides which files are the model, as transformers does, in a folder or on the hub alike."""

import json
from pathlib import Path, PurePath
from typing import Any, NamedTuple, Protocol

from ..ipc.errors import StartupError
from .gguf_names import gguf_parts

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TEMPLATES = "additional_chat_templates"
TOKENIZERS = (
    ("tokenizer.json",),
    ("tokenizer.model",),
    ("vocab.json", "merges.txt"),
    ("tekken.json",),
)
# Each of these is read only where a newer kind of file does not say the same.
OLDER_DOCUMENTS = (
    *(name for names in TOKENIZERS[1:] for name in names),
    "added_tokens.json",
    "chat_template.json",
)
DOCUMENTS = (
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    f"{TEMPLATES}/tool_use.jinja",
    *OLDER_DOCUMENTS,
)


class Source(Protocol):
    """A folder, or a repository on the hub. In messages it is its `str`."""

    @property
    def names(self) -> list[str]:
        """Of its files, as far as it lists them. Some mirrors of the hub list none."""
        ...

    def get(self, name: str) -> Path | None:
        """None if there is no such file."""
        ...


class ModelFiles(NamedTuple):
    folder: Path
    documents: list[str]  # the small files: the config, the tokenizer, the templates, an index
    weights: list[str]  # safetensors, or a GGUF model's parts


def files_at(path: Path, with_weights: bool = True) -> ModelFiles:
    """Of a folder or a GGUF file. The latter holds its config, so it is needed in any case."""
    try:
        if path.is_file():
            parts = [name for name in gguf_parts(path.name) if path.with_name(name).is_file()]
            return ModelFiles(path.parent, [], parts)
        folder = Folder(path)
        index, weights = choose_weights(folder) if with_weights else ([], [])
        return ModelFiles(path, choose_documents(folder) + index, weights)
    except OSError as error:
        raise StartupError(f"cannot read {error.filename}: {error.strerror}") from None


def choose_documents(source: Source) -> list[str]:
    templates = [name for name in source.names if PurePath(name).match(f"{TEMPLATES}/*.jinja")]
    return [name for name in dict.fromkeys([*DOCUMENTS, *templates]) if source.get(name)]


def require_tokenizer(source: Source, documents: list[str]) -> None:
    if not any(set(names) <= set(documents) for names in TOKENIZERS):
        raise lacks(source, " or ".join(" with ".join(names) for names in TOKENIZERS))


def choose_weights(source: Source) -> tuple[list[str], list[str]]:
    """The index, if one is used, and the safetensors. Whatever else lies there is not the model."""
    refuse_adapter(source)
    config = source.get(CONFIG)
    named = _field(config, "transformers_weights") if config else None
    if named is None:
        choices = [WEIGHTS, WEIGHT_INDEX]
    else:
        choices = [_inside(named, f"transformers_weights in {config}")]
    for name in choices:
        if (path := source.get(name)) and name.endswith(".index.json"):
            return [name], _shards(source, path)
        if path:
            return [], [name]
    hint = "weights in other formats are not loaded"
    if others := [name for name in source.names if name.endswith(".safetensors")]:
        hint = f"{others[0]} is loaded only under that name, or if the index names it"
    raise lacks(source, f"{' or '.join(choices)}; {hint}")


def refuse_adapter(source: Source) -> None:
    """transformers would apply it, so the weights beside it are not the model."""
    if source.get(ADAPTER_CONFIG) and any(map(source.get, ADAPTER_WEIGHTS)):
        raise StartupError(
            f"{source} holds an adapter ({ADAPTER_CONFIG}), which Stoker cannot apply; merge it "
            "into the base weights, or serve those from a folder without that file"
        )


def lacks(source: Source, what: str) -> StartupError:
    return StartupError(f"{source} cannot be served: it has no {what}")


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        paths = [*path.glob("*"), *path.glob(f"{TEMPLATES}/*")]
        self.names = sorted(str(each.relative_to(path)) for each in paths)

    def __str__(self) -> str:
        return str(self._path)

    def get(self, name: str) -> Path | None:
        return path if (path := self._path / name).is_file() else None


def _shards(source: Source, index: Path) -> list[str]:
    places = _field(index, "weight_map")
    if not places or not isinstance(places, dict):
        raise StartupError(f"cannot read {index}: it has no weight_map")
    shards = sorted({_inside(name, str(index)) for name in places.values()})
    for name in shards:
        if not source.get(name):
            raise lacks(source, f"{name}, which {index.name} names")
    return shards


def _inside(name: Any, where: str) -> str:
    if not isinstance(name, str) or PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise StartupError(f"{where} names {name!r}, which is no file in the model's folder")
    return str(PurePath(name))


def _field(path: Path, name: str) -> Any:
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    return fields.get(name) if isinstance(fields, dict) else None
